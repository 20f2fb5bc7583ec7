package diagnose

import (
	"slices"
	"testing"
)

func TestRankSet(t *testing.T) {
	for _, c := range []struct {
		name  string
		ranks []int
		want  RankSet
	}{
		{"no rank", nil, nil},
		{"one rank", []int{3}, RankSet{{First: 3, Count: 1, Stride: 1}}},
		{"unsorted, with a repeat", []int{2, 0, 1, 2}, RankSet{{First: 0, Count: 3, Stride: 1}}},
		{"a stride", []int{1, 9, 17}, RankSet{{First: 1, Count: 3, Stride: 8}}},
		{"two ranges", []int{0, 1, 8, 10}, RankSet{{First: 0, Count: 2, Stride: 1}, {First: 8, Count: 2, Stride: 2}}},
	} {
		set := RankSetOf(c.ranks)
		if !slices.Equal(set, c.want) {
			t.Errorf("%s: got %v, want %v", c.name, set, c.want)
		}
		sorted := slices.Compact(slices.Sorted(slices.Values(c.ranks)))
		if got := slices.Collect(set.All()); !slices.Equal(got, sorted) {
			t.Errorf("%s: the set yields %v", c.name, got)
		}
	}
}

func TestANonsensicalRangeIsBounded(t *testing.T) {
	for count, want := range map[int]int{-1: 0, 1 << 40: maxWorldSize} {
		got := 0
		for range (RankSet{{Count: count, Stride: 1}}).All() {
			got++
		}
		if got != want {
			t.Errorf("a range of %d yields %d ranks", count, got)
		}
	}
}

func TestFormatRanks(t *testing.T) {
	even := slices.Collect(RankSet{{Count: 4000, Stride: 2}}.All())
	for want, numbers := range map[string][]int{
		"rank 2":        {2},
		"ranks 0-1,3-7": {0, 1, 3, 4, 5, 6, 7},
		"ranks 0,2,4,6,8,10,12,14,16,18,20,22,... (4000 in all)": even,
	} {
		if got := FormatRanks(numbers); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
