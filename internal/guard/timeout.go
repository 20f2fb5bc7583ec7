package guard

import "time"

// WithTimeout returns the result of work, or fallback if work panics or takes longer than timeout. Work that
// is late is left running, because a call into a hung file system cannot be cancelled.
func WithTimeout[T any](timeout time.Duration, fallback T, work func() T) T {
	result := make(chan T, 1)
	go func() {
		value := fallback
		Run("working in the background", func() { value = work() })
		result <- value
	}()
	select {
	case value := <-result:
		return value
	case <-time.After(timeout):
		return fallback
	}
}
