package lazy

import "testing"

func TestNilPatternMatchesAnything(t *testing.T) {
	if !Pattern(nil).Matches("x") || !Compile("^x").Matches("x") || Compile("^y").Matches("x") {
		t.Error("wrong matches")
	}
}

func TestMemoCallsItsFunctionOnceForEachKey(t *testing.T) {
	calls := 0
	double := Memo(func(n int) int {
		calls++
		return 2 * n
	})
	sum := double(1) + double(2) + double(1)
	if sum != 8 || calls != 2 {
		t.Errorf("got the sum %d after %d calls", sum, calls)
	}
}
