package slowdown

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"
)

const (
	second = time.Second
	minute = time.Minute
	hour   = time.Hour
	// unnamed is a function whose name does not give away an evaluation or a save.
	unnamed = "run"
)

func TestHealthyJobsAreNotEvenSampled(t *testing.T) {
	for name, run := range map[string]func(j *job){
		"thousands of steps a second": func(j *job) { j.train(30*minute, second/3000) },
		"steps of minutes":            func(j *job) { j.train(48*hour, 4*minute) },
		"warm-up and compilation": func(j *job) {
			j.train(10*minute, 2*minute)
			j.train(10*minute, 3*second)
			j.train(2*hour, second)
		},
		"a fast first phase": func(j *job) {
			j.train(7*minute, second/500)
			j.train(2*hour, second)
		},
		"a jump of the step number when a checkpoint is loaded": func(j *job) {
			j.train(10*second, second)
			j.countSteps(1e6)
			j.train(2*hour, second)
		},
		"a fast phase in a long run": func(j *job) {
			j.train(3*hour, second)
			j.train(20*minute, second/5)
			j.train(hour, second)
		},
		"steps that get longer by less than half": func(j *job) {
			j.train(hour, second)
			j.train(3*hour, 1800*time.Millisecond)
		},
		"batches that are sorted by length, fifty at a time": func(j *job) {
			j.repeat(12*hour, func(i int) { j.step(0, time.Duration(50-i%50)*second/2) })
		},
		"a slow spell of two minutes": func(j *job) {
			j.train(hour, second)
			j.train(100*second, 4*second)
			j.train(hour, second)
		},
		"evaluations that begin late, come often and last long": func(j *job) {
			j.train(hour, second)
			j.repeat(3*hour, func(int) {
				j.train(20*second, second)
				j.evaluate(3*minute, unnamed)
			})
		},
		"saves that begin late, come often and last long": func(j *job) {
			j.train(hour, second)
			j.repeat(3*hour, func(int) {
				j.train(20*second, second)
				j.save(3*minute, unnamed)
			})
		},
		"long evaluations that nothing shows": func(j *job) {
			j.hasHook = false
			j.repeat(12*hour, func(int) {
				j.train(20*minute, second)
				j.evaluate(hour, unnamed)
			})
		},
		"slow beats in a phase of evaluation": func(j *job) {
			j.repeat(6*hour, func(i int) {
				j.train(30*minute, second)
				j.inPhase("validation", func() { j.train(30*minute, time.Duration(1+4*i)*second) })
			})
		},
		"a declared phase with longer steps": func(j *job) {
			j.inPhase("frozen", func() { j.train(hour, second/5) })
			j.inPhase("unfrozen", func() { j.train(hour, second) })
		},
		"more accumulation of gradients": func(j *job) {
			for _, batches := range []int{1, 4, 16} {
				j.repeat(hour, func(i int) {
					j.loadBatch()
					j.spend(second/2, "forward")
					if i%batches == 0 {
						j.countSteps(1)
					}
				})
			}
		},
		"another source of steps": func(j *job) {
			j.repeat(hour, func(int) {
				j.spend(second/10, "tokenize")
				j.counts.Counter = "lines"
				j.counts.Steps++
			})
			j.train(hour, second)
		},
		"a progress bar that counts something else": func(j *job) {
			j.train(hour, second/100)
			j.counts.FinishedBars++
			j.train(hour, second)
		},
		"two programs, and a restart that begins with the slower one": func(j *job) {
			for range 2 {
				j.train(hour, 3*second)
				j.counts.FinishedPrograms++
				j.train(hour, second)
				j.restart()
			}
		},
		"a restart that warms up as slowly as the first start": func(j *job) {
			for range 2 {
				j.train(15*minute, 4*second)
				j.train(hour, second)
				j.restart()
			}
		},
		"time slices of a scheduler": func(j *job) {
			j.train(hour, second)
			j.repeat(3*hour, func(int) {
				j.train(30*second, second)
				j.suspend(90 * second)
			})
		},
		"a hang": func(j *job) {
			j.train(hour, second)
			j.spend(2*hour, "all_reduce")
			j.train(hour, second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(1)
			run(j)
			if len(j.found) > 0 || j.samples > 0 {
				t.Errorf("%d samples have found %+v", j.samples, j.found)
			}
		})
	}
}

func TestLongRolloutsWithBurstsOfUpdatesAreNoSlowdown(t *testing.T) {
	j := newJob(1)
	j.repeat(24*hour, func(int) {
		j.spend(j.between(5*minute, 15*minute), "generate")
		j.train(j.between(20*second, 2*minute), second/4)
	})
	if len(j.found) > 0 {
		t.Errorf("found %+v", j.found)
	}
}

func TestSamplesExcuseEvaluationsAndSavesThatTheCountsHide(t *testing.T) {
	for name, pause := range map[string]func(j *job){
		"frequent evaluations": func(j *job) { j.evaluate(minute, "evaluate") },
		"frequent saves":       func(j *job) { j.save(minute, "save_checkpoint") },
		"a long evaluation with beats": func(j *job) {
			j.repeat(3*hour, func(int) {
				j.spend(5*second, "validate")
				j.countSteps(1)
			})
			j.train(hour, second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(1)
			j.hasHook = false
			j.train(hour, second)
			j.repeat(4*hour, func(int) {
				j.train(15*second, second)
				pause(j)
			})
			if len(j.found) > 0 || j.samples == 0 || j.samples > 200 {
				t.Errorf("%d samples have found %+v", j.samples, j.found)
			}
		})
	}
}

func TestSlowdownsAreFound(t *testing.T) {
	for name, c := range map[string]struct {
		stepTime time.Duration
		// slow makes some steps of the slowdown.
		slow   func(j *job)
		factor float64
		within time.Duration
	}{
		"every batch waits": {second, func(j *job) { j.step(2*second, second) }, 3, 8 * minute},
		"thousands of steps a second": {
			second / 1000, func(j *job) { j.trainWaiting(second, second/250, second/1000) }, 5, 8 * minute,
		},
		"steps of minutes": {2 * minute, func(j *job) { j.step(4*minute, 2*minute) }, 3, 5 * hour},
		"every third batch waits": {second, func(j *job) {
			j.step(0, second)
			j.step(0, second)
			j.step(6*second, second)
		}, 3, 8 * minute},
		"a long wait for each shard": {second, func(j *job) {
			j.train(2*minute, second)
			j.step(6*minute, second)
		}, 4, 90 * minute},
		"between evaluations of a few slow batches": {second, func(j *job) {
			j.trainWaiting(5*second, 2*second, second)
			j.repeat(8*second, func(int) {
				j.spend(2*second, "evaluate")
				j.loadBatch()
			})
			j.step(2*second, second)
		}, 3, 30 * minute},
		"between evaluations and saves": {second, func(j *job) {
			j.trainWaiting(40*second, 2*second, second)
			j.evaluate(minute, "evaluate")
			j.save(20*second, "save")
		}, 3, 25 * minute},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(1)
			j.train(max(30*minute, 100*c.stepTime), c.stepTime)
			onset := j.now
			j.repeat(2*c.within, func(int) { c.slow(j) })
			recovery := j.now
			j.train(max(30*minute, 100*c.stepTime), c.stepTime)

			if len(j.found) != 1 {
				t.Fatalf("found %+v", j.found)
			}
			found := j.found[0]
			wantNear(t, "the usual rate", found.UsualRate, 1/c.stepTime.Seconds())
			wantNear(t, "the factor", found.UsualRate/found.Rate, c.factor)
			if found.reported-onset > c.within || (found.started-onset).Abs() > c.within/4 ||
				(found.ended-recovery).Abs() > c.within/4 {
				t.Errorf("a slowdown from %s to %s was found as %+v", onset, recovery, found)
			}
			if !strings.HasPrefix(found.ExtraTime.Summary, "the extra time goes to read_batch (train.py:7)") {
				t.Errorf("the summary is %q", found.ExtraTime.Summary)
			}
		})
	}
}

func wantNear(t *testing.T, what string, got, want float64) {
	t.Helper()
	if math.Abs(got/want-1) > 0.3 {
		t.Errorf("%s is %g, want about %g", what, got, want)
	}
}

func TestEachSlowdownIsFoundOnce(t *testing.T) {
	for name, c := range map[string]struct {
		run func(j *job)
		// want has a letter for each slowdown: e if it has ended, and o if it is open.
		want string
	}{
		"one that never ends": {func(j *job) { j.train(24*hour, 3*second) }, "o"},
		"two with a recovery between": {func(j *job) {
			j.train(hour, 3*second)
			j.train(10*minute, second)
			j.train(hour, 3*second)
		}, "eo"},
		"a rate that hovers about the limit": {func(j *job) {
			j.repeat(6*hour, func(int) {
				j.train(10*minute, 2200*time.Millisecond)
				j.train(10*minute, 1850*time.Millisecond)
			})
		}, "o"},
		"a gradual decline": {func(j *job) {
			for i := range 60 {
				j.train(10*minute, second+time.Duration(i*i)*second/1000)
			}
		}, "o"},
		"restarts onto a slower node": {func(j *job) {
			for range 2 {
				j.restart()
				j.train(20*minute, 3*second)
			}
		}, "oo"},
		"a relaunch that cures it": {func(j *job) {
			j.train(20*minute, 3*second)
			j.detector.NoteRelaunch()
			j.counts.Steps = 0
			j.train(20*minute, second)
		}, "e"},
		"another program after it": {func(j *job) {
			j.train(20*minute, 3*second)
			j.counts.FinishedPrograms++
			j.train(hour, 5*second)
		}, "e"},
		"batches that every other reading sees together": {func(j *job) {
			j.counts.FinishedPrograms++
			for _, wait := range []time.Duration{0, 3 * second} {
				j.repeat(2*hour, func(int) {
					j.step(wait, second/2)
					j.step(wait, second/2)
					j.spend(second/4, "log")
				})
			}
		}, "o"},
		"a save in every step": {func(j *job) {
			for _, wait := range []time.Duration{0, 5 * second} {
				j.repeat(hour, func(int) {
					j.step(wait, second/2)
					j.save(second/2, "save")
				})
			}
		}, "o"},
		"a phase around the whole training": {func(j *job) {
			j.inPhase("train", func() {
				j.train(hour, second)
				j.train(hour, 3*second)
			})
		}, "o"},
		"a progress bar for each short epoch": {func(j *job) {
			j.counts.FinishedBars++
			for _, stepTime := range []time.Duration{second, 3 * second} {
				j.repeat(hour, func(int) {
					j.train(100*stepTime, stepTime)
					j.counts.FinishedBars++
				})
			}
		}, "o"},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(1)
			j.train(hour, second)
			c.run(j)
			var got string
			for _, found := range j.found {
				got += map[bool]string{true: "o", false: "e"}[found.ended == 0]
			}
			if got != c.want {
				t.Errorf("found %q, want %q: %+v", got, c.want, j.found)
			}
		})
	}
}

func TestAHangDuringTheSamplingIsLeftToTheLooks(t *testing.T) {
	j := newJob(1)
	j.train(hour, second)
	for j.samples == 0 {
		j.step(2*second, second)
	}
	j.spend(10*second, "all_reduce")
	before := j.samples
	j.spend(hour, "all_reduce")
	if j.samples != before || len(j.found) > 0 {
		t.Errorf("%d samples of the hang have found %+v", j.samples-before, j.found)
	}
}

func TestWindowsFollowTheTimeout(t *testing.T) {
	got := fmt.Sprint(windowLength(0), windowLength(2*second), windowLength(minute), windowLength(2*hour))
	if got != "1m0s 1s 12s 1m0s" {
		t.Errorf("the windows last %s", got)
	}
}
