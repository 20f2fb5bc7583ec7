package probes

// Optional is a value that may be missing. A pointer would not do between nodes, since gob turns one to
// a zero into nil.
type Optional[T any] struct {
	Value T
	Set   bool
}

// Maybe returns what p points to, if anything.
func Maybe[T any](p *T) (o Optional[T]) {
	if p != nil {
		o = Optional[T]{*p, true}
	}
	return o
}

// Pointer is the reverse of Maybe.
func (o Optional[T]) Pointer() *T {
	if !o.Set {
		return nil
	}
	return &o.Value
}
