package probes

import "time"

// Within returns what work does, or fallback if that takes too long. work is then left to itself: a call
// into a hung file system cannot be called off.
func Within[T any](patience time.Duration, fallback T, work func() T) T {
	result := make(chan T, 1)
	go func() { result <- work() }()
	select {
	case value := <-result:
		return value
	case <-time.After(patience):
		return fallback
	}
}
