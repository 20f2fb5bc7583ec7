package node

// startingPoint is what an attempt has started from.
type startingPoint struct {
	// origin is the number of steps that were done before the attempt's first, or 0 if that is not known.
	origin int64
	// newestLoad is the time of the newest file that it has loaded, in Unix nanoseconds, or 0.
	newestLoad int64
}
