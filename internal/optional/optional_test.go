package optional

import "testing"

func TestZeroIsNotMissing(t *testing.T) {
	if got := FromPointer(new(0)).Pointer(); got == nil || *got != 0 {
		t.Errorf("zero gives %v", got)
	}
	if got := FromPointer[int](nil).Pointer(); got != nil {
		t.Errorf("nil gives %v", *got)
	}
}
