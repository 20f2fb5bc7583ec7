package diagnose

import "slices"

// filter returns a new slice with the values that pass a test.
func filter[T any](values []T, test func(T) bool) []T {
	var passed []T
	for _, value := range values {
		if test(value) {
			passed = append(passed, value)
		}
	}
	return passed
}

// every reports whether all values pass a test. That is true of an empty slice.
func every[T any](values []T, test func(T) bool) bool {
	return !slices.ContainsFunc(values, func(value T) bool { return !test(value) })
}

// firstN returns the first n values, or all of them if there are fewer.
func firstN[T any](values []T, n int) []T { return values[:min(len(values), n)] }

func setOf[T comparable](values []T) map[T]bool {
	set := make(map[T]bool, len(values))
	for _, value := range values {
		set[value] = true
	}
	return set
}

// groupBy sorts values into sets with equal keys, and puts the smallest set first. The values of a set, and sets of
// equal size, keep the order of the input.
func groupBy[T any, K comparable](values []T, keyOf func(T) K) [][]T {
	var sets [][]T
	indexByKey := map[K]int{}
	for _, value := range values {
		key := keyOf(value)
		index, known := indexByKey[key]
		if !known {
			index = len(sets)
			indexByKey[key] = index
			sets = append(sets, nil)
		}
		sets[index] = append(sets[index], value)
	}
	slices.SortStableFunc(sets, func(a, b []T) int { return len(a) - len(b) })
	return sets
}

// withFirst returns a new slice in which the value at an index has moved to the front.
func withFirst[T any](values []T, index int) []T {
	return slices.Concat(values[index:index+1], values[:index], values[index+1:])
}

// sortedSet returns the numbers in ascending order, each of them once.
func sortedSet(numbers []int) []int { return slices.Compact(slices.Sorted(slices.Values(numbers))) }
