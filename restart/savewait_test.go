package restart

import (
	"testing"
	"time"
)

func TestSaveWait(t *testing.T) {
	type reading struct {
		millis      int64
		offsets     map[string]int64
		stillSaving bool
	}
	a := func(offset int64) map[string]int64 { return map[string]int64{"a.pt": offset} }
	b := map[string]int64{"b.pt": 0}
	for name, readings := range map[string][]reading{
		"no checkpoint is open":   {{0, nil, false}},
		"a file keeps growing":    {{0, a(1), true}, {9000, a(2), true}, {18000, a(3), true}},
		"the writer is stuck":     {{0, a(1), true}, {10000, a(1), true}, {10001, a(1), false}},
		"the file is closed":      {{0, a(1), true}, {100, nil, true}, {600, nil, true}, {601, nil, false}},
		"the next file is opened": {{0, a(1), true}, {100, nil, true}, {500, b, true}, {5000, b, true}},
	} {
		var wait SaveWait
		for _, r := range readings {
			if got := wait.Observe(time.UnixMilli(r.millis), r.offsets); got != r.stillSaving {
				t.Errorf("%s: after %d ms, stillSaving is %v", name, r.millis, got)
			}
		}
	}
}

func TestSaveWaitTimesOut(t *testing.T) {
	began := time.Unix(0, 0)
	limited := SaveWait{Began: began, Timeout: time.Minute}
	if limited.TimedOut(began.Add(59*time.Second)) || !limited.TimedOut(began.Add(time.Minute)) {
		t.Error("a wait of one minute does not end after one minute")
	}
	unlimited := SaveWait{Began: began}
	if unlimited.TimedOut(began.Add(24 * time.Hour)) {
		t.Error("a timeout of 0 has ended")
	}
}
