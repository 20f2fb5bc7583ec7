// Package optional defines Value, which holds a value that may be missing.
package optional

// Value is a value that may be missing. It is used instead of a pointer in messages between nodes, because gob
// decodes a pointer to a zero as nil.
type Value[T any] struct {
	Value T    `json:"value"`
	Set   bool `json:"set"`
}

// FromPointer returns the value that p points to, or a missing value if p is nil.
func FromPointer[T any](p *T) Value[T] {
	if p == nil {
		return Value[T]{}
	}
	return Value[T]{Value: *p, Set: true}
}

// Pointer returns a pointer to a copy of the value, or nil if the value is missing.
func (v Value[T]) Pointer() *T {
	if !v.Set {
		return nil
	}
	return &v.Value
}
