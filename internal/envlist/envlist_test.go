package envlist

import "testing"

func TestLookup(t *testing.T) {
	environ := []string{"RANK_FILE=a", "RANK=3", "RANK=4", "EMPTY=", "OPTIONS=-Dx=1"}
	for _, test := range []struct {
		name, value string
		isSet       bool
	}{
		{"RANK", "3", true},
		{"EMPTY", "", true},
		{"OPTIONS", "-Dx=1", true},
		{"RAN", "", false},
	} {
		if value, isSet := Lookup(environ, test.name); value != test.value || isSet != test.isSet {
			t.Errorf("%s: got %q and %v, want %q and %v", test.name, value, isSet, test.value, test.isSet)
		}
	}
}
