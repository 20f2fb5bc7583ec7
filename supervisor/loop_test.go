package supervisor

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
	"stepwatch/probes"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/replay"
)

func hangs(j *fakeJob) { j.train(10) }

func finishes(j *fakeJob) {
	j.train(20)
	j.exit(0)
}

func TestAStallIsWarnedOfKilledAndRestarted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, hangs, finishes)
		f.lead(0)
		f.wantPrinted("warning: no progress for", "stacks, innermost call first", "rank 1 never joined all_reduce")
		replays := f.wantReplays(
			"incident-0001: rank-stuck, rank 1, trigger idle, action restart",
			"end: no incident, exit code 0",
		)
		live := f.record.Incidents[0]
		if live.QuietSeconds < 300 || live.QuietSeconds > 302 || *live.Step != 10 || len(f.record.Attempts) != 2 {
			t.Errorf("the incident is %+v", live)
		}
		replayed := *replays["incident-0001"].Incident
		got := report.Headline(replayed) + report.Incident(replayed, "") + report.Stacks(replayed)
		want := report.Headline(live) + report.Incident(live, "") + report.Stacks(live)
		if got != want {
			t.Errorf("the replay tells\n%s\nbut the run told\n%s", got, want)
		}
	})
}

func TestALongEvaluationIsLeftAloneAndKeptAsAPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func(j *fakeJob) {
			j.train(10)
			j.evaluate(20 * time.Minute)
			finishes(j)
		})
		f.lead(0)
		replays := f.wantReplays("pause-0001: no incident", "end: no incident, exit code 0")
		const warning = "stepwatch: warning: rank 1 has worked for 15m9s without a step, and is in load (train.py:"
		warnedOnce := strings.HasPrefix(f.printed, warning) && strings.Count(f.printed, "stepwatch:") == 1
		if looks := len(replays["pause-0001"].Looks); looks < 100 || !warnedOnce {
			t.Errorf("the pause has %d looks, and the run printed %q", looks, f.printed)
		}
		// Each look finds work, so only the busy timeout of two hours comes closer.
		pause := replays["pause-0001"]
		if math.Abs(pause.QuietSeconds-20*60) > 2 || math.Abs(*pause.ClosestSeconds-100*60) > 2 {
			t.Errorf("the pause took %v s, and had %v s left", pause.QuietSeconds, *pause.ClosestSeconds)
		}
	})
}

func TestASuspensionIsKeptAsOnePause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func(j *fakeJob) {
			j.train(10)
			j.locked(func() { j.stopped = true })
			time.Sleep(20 * time.Minute)
			j.locked(func() { j.stopped = false })
			finishes(j)
		})
		f.lead(0)
		looks := f.wantReplays("pause-0001: no incident", "end: no incident, exit code 0")["pause-0001"].Looks
		if len(looks) < 100 || looks[len(looks)/2].Activity != diagnose.Suspended {
			t.Errorf("the pause has the looks %v", looks)
		}
	})
}

func TestOnlyTheLongestPausesAreKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func(j *fakeJob) {
			for _, seconds := range []time.Duration{20, 10, 30, 40, 50, 11, 60, 15} {
				j.train(10)
				j.evaluate(seconds * time.Second)
			}
			finishes(j)
		})
		f.lead(0)
		f.wantReplays(
			"pause-0001: no incident", "pause-0003: no incident", "pause-0004: no incident",
			"pause-0005: no incident", "pause-0006: no incident", "end: no incident, exit code 0",
		)
	})
}

func TestWorkWithoutStepsEndsAtTheBusyTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func(j *fakeJob) {
			j.train(10)
			j.evaluate(11 * time.Minute)
		})
		f.config.Machine.BusyTimeout = 10 * time.Minute
		f.config.Machine.Policy.MaxRestarts = 0
		f.lead(machine.ExitStalled)
		f.wantReplays("incident-0001: rank-stuck, rank 1, trigger busy, action stop")
		time.Sleep(time.Minute) // This lets the script end.
	})
}

func TestACrashIsRestartedButATypoIsNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		crashes := func(j *fakeJob) {
			j.train(3)
			j.fail("ValueError: bad sample")
		}
		f := newFixture(t, crashes, func(j *fakeJob) { j.fail("NameError: name 'tourch' is not defined") })
		f.lead(1)
		f.wantReplays(
			"incident-0001: crash, rank 1, trigger crashed, action restart",
			"incident-0002: crash, rank 1, trigger crashed, action stop")
	})
}

// observeIdlePause runs a job under --observe that trains, is idle for a while, and then finishes.
func observeIdlePause(t *testing.T, pause time.Duration) *fixture {
	t.Helper()
	f := newFixture(t, func(j *fakeJob) {
		j.train(10)
		time.Sleep(pause)
		finishes(j)
	})
	f.config.Machine.Observe = true
	f.lead(0)
	return f
}

func TestObserveReportsAStallAndKillsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := observeIdlePause(t, 10*time.Minute)
		if len(f.record.Attempts) != 1 || len(f.record.Incidents) != 1 || f.record.Incidents[0].Reason != "--observe" {
			t.Errorf("the run is %+v", f.record)
		}
	})
}

func TestAPauseUnderObserveShowsHowCloseADeadlineWas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := observeIdlePause(t, 4*time.Minute)
		pause := f.wantReplays("pause-0001: no incident", "end: no incident, exit code 0")["pause-0001"]
		if pause.ClosestSeconds == nil || math.Abs(*pause.ClosestSeconds-60) > 2 {
			t.Errorf("got\n%s", pause.Text("the pause"))
		}
	})
}

func TestTheRestOfAnObservedStallIsNotSaidToHaveKeptItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := observeIdlePause(t, 10*time.Minute)
		pause, err := replay.FromFile(diagnose.NewRules(), filepath.Join(f.config.Dir, "evidence/pause-0001.json.gz"))
		if text := pause.Text("the pause"); err != nil || !strings.Contains(text, "had passed a deadline") {
			t.Errorf("got %v and\n%s", err, text)
		}
	})
}

func TestAFaultDoesNotShowTheStacksOfAnEarlierPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func(j *fakeJob) {
			j.train(10)
			j.evaluate(time.Minute)
			j.train(600)
			j.locked(func() {
				j.lookHangs = true
				j.update.FatalFault = probes.Fault{Message: "the GPU has fallen off the bus"}
			})
		})
		f.lead(machine.ExitCordoned)
		if incident := f.record.Incidents[0]; len(incident.Groups) > 0 || len(incident.Processes) > 0 {
			t.Errorf("the incident has the stacks\n%s", report.Stacks(incident))
		}
	})
}

func TestAnUnhealthyNodeIsCordoned(t *testing.T) {
	for name, prepare := range map[string]func(*fixture) (want string){
		"before the launch": func(f *fixture) string {
			f.nodes.beforeLaunch = failedCheck()
			return "gpu-fault, no culprit, trigger unfit, action cordon"
		},
		"after a stall": func(f *fixture) string {
			f.nodes.afterFailure = failedCheck()
			return "gpu-fault, rank 1, trigger idle, action cordon"
		},
		"while the job runs": func(f *fixture) string {
			f.nodes.scripts[0] = func(j *fakeJob) {
				j.train(3)
				fault := probes.Fault{GPU: "GPU 0", Reason: "xid-79", Message: "Xid 79"}
				j.locked(func() { j.update.FatalFault = fault })
			}
			return "gpu-fault, no culprit, trigger fault, action cordon"
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t, hangs)
				want := prepare(f)
				f.lead(machine.ExitCordoned)
				f.wantReplays("incident-0001: " + want)
				list, _ := cordon.UserList()
				entries, err := list.Entries()
				if err != nil || !slices.Equal(cordon.NodeNames(entries), []string{"gpu-17"}) {
					t.Errorf("the list of bad nodes is %+v, %v", entries, err)
				}
			})
		})
	}
}

func TestTheBudgetOutlastsTheRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, hangs)
		f.config.BudgetName = "test"
		f.config.Machine.Policy.MaxRestarts = 1
		f.lead(127) // The restart has no script.

		f.config.IsRerun = true
		f.nodes.scripts = []script{func(*fakeJob) {}}
		f.lead(machine.ExitStalled)
		f.wantPrinted("no new progress after restart 1 of 1")
		f.wantReplays("incident-0001: rank-stuck, rank 1, trigger idle, action stop")
	})
}

func TestTheBudgetIsStoredWithoutARunDirectory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, hangs)
		f.config.Dir = "/dev/null/run"
		f.config.BudgetName = "test"
		f.config.Machine.Policy.MaxRestarts = 1
		f.leadWithoutReading(127) // The restart has no script.
		f.wantPrinted("cannot keep the record")

		f.config.IsRerun = true
		f.nodes.scripts = []script{func(*fakeJob) {}}
		f.leadWithoutReading(machine.ExitStalled)
		f.wantPrinted("no new progress after restart 1 of 1")
	})
}

func TestAFailedWriteLeavesTheLastMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, finishes)
		f.config.MetricsFile = filepath.Join(t.TempDir(), "metrics")
		const earlier = "the earlier metrics"
		if err := os.WriteFile(f.config.MetricsFile, []byte(earlier), 0o644); err != nil {
			t.Fatal(err)
		}
		r := newRun(f.config, nil, newLogger(func([]byte) {}, false))
		defer close(r.log.queue)
		r.status.latest.Store(&record.Status{})
		// Every write to /dev/full fails as on a full disk.
		if err := os.Symlink("/dev/full", fmt.Sprintf("%s.%d.new", f.config.MetricsFile, os.Getpid())); err != nil {
			t.Fatal(err)
		}
		r.writeMetricsFile()
		if info, err := os.Lstat(f.config.MetricsFile); err != nil || info.Size() != int64(len(earlier)) {
			t.Errorf("the file is now %v: %v", info, err)
		}
	})
}

func TestASignalEndsTheRunWithoutAnIncident(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, hangs)
		time.AfterFunc(time.Minute, func() { f.signals <- syscall.SIGTERM })
		f.lead(143)
		f.wantReplays("end: no incident, exit code 143")
	})
}

func TestABlockedLaunchIsWarnedOfAndGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.nodes.launchBlocked = make(chan struct{})
		defer close(f.nodes.launchBlocked)
		f.lead(machine.ExitStalled)
		f.wantPrinted("warning: the command has not started after 10s", "may be hung; giving up")
	})
}

func TestTheStatusOfASlowRestartIsRestarting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, hangs, finishes)
		f.nodes.launchBlocked = make(chan struct{}, 1)
		f.nodes.launchBlocked <- struct{}{} // The first launch goes through.
		var status record.Status
		time.AfterFunc(10*time.Minute, func() {
			if run, err := record.Read(f.config.Dir); err == nil {
				status = run.Status(nil)
			}
			close(f.nodes.launchBlocked)
		})
		f.lead(0)
		if status.State != record.Restarting || status.Attempt != 1 {
			t.Errorf("the status was %+v", status)
		}
	})
}

func TestLooksThatPanicEndNoJob(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func(j *fakeJob) {
			j.train(10)
			j.locked(func() { j.lookPanics = true })
			time.Sleep(20 * time.Minute)
			j.exit(0)
		})
		f.lead(0)
		f.wantReplays("end: no incident, exit code 0")
	})
}

func TestNoRestartAfterAPanicInTheWaitForTheLastProcess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hangsWithoutResult := func(j *fakeJob) {
			j.train(10)
			j.locked(func() { j.resultPanics = true })
		}
		f := newFixture(t, hangsWithoutResult, finishes)
		f.lead(machine.ExitStalled)
		f.wantPrinted("after an internal error, the job may still have processes")
	})
}

func TestVerboseLogsEachLookAndDecisionAsJSON(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, hangs, finishes)
		f.config.Verbose = true
		f.config.Machine.Timeout = 10 * time.Second
		f.lead(0)
		var effects, activities []string
		for line := range strings.Lines(f.printed) {
			kind, fields, _ := strings.Cut(strings.TrimPrefix(line, "stepwatch: "), ": ")
			var entry struct{ Effect, Activity string }
			if kind != "look" && kind != "decision" {
				continue
			}
			if err := json.Unmarshal([]byte(fields), &entry); err != nil {
				t.Fatalf("%s: %v", line, err)
			}
			if kind == "look" {
				activities = append(activities, entry.Activity)
			} else {
				effects = append(effects, entry.Effect)
			}
		}
		const want = "check launch warn open-incident kill probe close-incident launch kill finish"
		activities = slices.Compact(activities)
		if strings.Join(effects, " ") != want || !slices.Equal(activities, []string{"unknown", "idle"}) {
			t.Errorf("the decisions are %v, and the looks found %v", effects, activities)
		}
	})
}

func TestASecretReachesNeitherTheMessagesNorTheReplay(t *testing.T) {
	const token = "invented-token-4711"
	secret.ForThisProcess().Learn(token)
	synctest.Test(t, func(t *testing.T) {
		crashes := func(j *fakeJob) {
			j.train(3)
			j.fail("ValueError: cannot log in with " + token)
		}
		f := newFixture(t, crashes, finishes)
		f.config.Verbose = true
		f.lead(0)
		replays := f.wantReplays(
			"incident-0001: crash, rank 1, trigger crashed, action restart",
			"end: no incident, exit code 0",
		)
		replayedError := replays["incident-0001"].Incident.Error
		if strings.Contains(f.printed, token) || replayedError != "ValueError: cannot log in with "+secret.Marker {
			t.Errorf("the replay has the error %q, and the run printed:\n%s", replayedError, f.printed)
		}
	})
}
