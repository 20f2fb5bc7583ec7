package stacks

import (
	"testing"
	"time"
)

func TestWorksInKernel(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		name string
		used threadCounters
		want bool
	}{
		{"computing and logging", threadCounters{userTime: 1000 * ms, bytes: 500, sleeps: 9}, false},
		{"spinning on sched_yield", threadCounters{userTime: 300 * ms, kernelTime: 700 * ms}, false},
		{"reading a file", threadCounters{userTime: 1000 * ms, bytes: largeTransfer}, true},
		{"receiving", threadCounters{userTime: 900 * ms, kernelTime: 50 * ms, sleeps: manySleeps}, true},
		{"in one long call", threadCounters{kernelTime: 1000 * ms}, true},
	} {
		if got := worksInKernel(threadCounters{}, c.used); got != c.want {
			t.Errorf("%s gives %v", c.name, got)
		}
	}
}

// Each case is like one that was measured over a second, on two cores shared with up to 48 processes.
func TestRanAlmostOnlyInKernel(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		name string
		used threadCounters
		want bool
	}{
		{"in getrandom, with a stray tick", threadCounters{userTime: 10 * ms, kernelTime: 410 * ms}, true},
		{"in getrandom, with a twentieth of a core", threadCounters{kernelTime: 50 * ms}, true},
		{"yielding to other processes", threadCounters{userTime: 10 * ms}, false},
		{"spinning on poll", threadCounters{userTime: 40 * ms, kernelTime: 60 * ms}, false},
	} {
		if got := ranAlmostOnlyInKernel(threadCounters{}, c.used); got != c.want {
			t.Errorf("%s gives %v", c.name, got)
		}
	}
}

func TestRanInUserSpace(t *testing.T) {
	for _, c := range []struct {
		name string
		used threadCounters
		want bool
	}{
		{"a tick of user time", threadCounters{userTime: 10 * time.Millisecond}, true},
		{"yielding", threadCounters{preemptions: 3, onCPU: 30 * time.Microsecond}, true},
		{"preempted in a long call", threadCounters{preemptions: 3, onCPU: 9 * time.Millisecond}, false},
		{"a kernel without schedstat", threadCounters{preemptions: 3}, false},
	} {
		if got := ranInUserSpace(threadCounters{}, c.used); got != c.want {
			t.Errorf("%s gives %v", c.name, got)
		}
	}
}

func TestCounterHistory(t *testing.T) {
	const tid = 7
	var recent counterHistory
	for _, c := range []struct {
		second       int64
		comparedWith int64
	}{{0, 0}, {1, 0}, {2, 0}, {3, 1}, {10, 3}, {30, 30}} {
		before, _ := recent.add(tid, threadCounters{at: time.Unix(c.second, 0)})
		if before.at.Unix() != c.comparedWith {
			t.Errorf("second %d is compared with %d, want %d", c.second, before.at.Unix(), c.comparedWith)
		}
	}
	recent.countHalt(tid)
	if _, now := recent.add(tid, threadCounters{at: time.Unix(31, 0), sleeps: 1}); now.sleeps != 0 {
		t.Errorf("our own halt counts as %d sleeps", now.sleeps)
	}
}
