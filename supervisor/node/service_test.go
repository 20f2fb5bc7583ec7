package node

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
)

// fakeServedJob is a job without processes. It notes what is done to it.
type fakeServedJob struct {
	// exit takes the command's exit code. Closing exit ends the command without one.
	exit chan int
	// during runs inside Poll, Look, Collect and Probe.
	during func()

	mu       sync.Mutex
	notes    []string
	progress []machine.Progressed
}

func (j *fakeServedJob) note(text string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.notes = append(j.notes, text)
}

func (j *fakeServedJob) Poll() ProgressReport {
	j.during()
	j.mu.Lock()
	defer j.mu.Unlock()
	report := ProgressReport{Events: j.progress}
	j.progress = nil
	return report
}

func (j *fakeServedJob) Look(context.Context, bool, bool) (diagnose.Sample, diagnose.Work) {
	j.during()
	j.note("look")
	return diagnose.Sample{Processes: []stacks.Process{{PID: 7, Name: "trainer"}}}, diagnose.Work{}
}

func (j *fakeServedJob) Collect(context.Context, CollectRequest) []record.Collected {
	j.during()
	j.note("collect")
	return nil
}

func (j *fakeServedJob) Probe(context.Context, diagnose.Cause, bool) host.Report {
	j.during()
	j.note("probe")
	return host.Report{}
}

func (j *fakeServedJob) Signal(sig syscall.Signal) bool {
	j.note(sig.String())
	return true
}

func (j *fakeServedJob) Kill(leftovers bool) {
	if leftovers {
		j.note("kill leftovers")
	} else {
		j.note("kill")
	}
}

func (j *fakeServedJob) DumpAndKill() { j.note("dump and kill") }

func (j *fakeServedJob) AwaitExit() (code int, exited bool) {
	code, exited = <-j.exit
	return code, exited
}

func (*fakeServedJob) BeginRescue() RescueOffers                         { return RescueOffers{} }
func (*fakeServedJob) Rescue(context.Context, RescueRequest) RescueReply { return RescueReply{} }
func (*fakeServedJob) SignalToSave(SaveRequest) SaveProgress             { return SaveProgress{} }
func (*fakeServedJob) EndSaving(bool)                                    {}

func (j *fakeServedJob) Release()                                        { j.note("release") }
func (j *fakeServedJob) Close()                                          { j.note("close") }
func (*fakeServedJob) AwaitResult() AttemptResult                        { return AttemptResult{} }
func (*fakeServedJob) FatalFault() probes.Fault                          { return probes.Fault{} }
func (*fakeServedJob) Snapshot(context.Context, bool) diagnose.Sample    { return diagnose.Sample{} }
func (*fakeServedJob) Pace(context.Context) map[int]diagnose.PythonState { return nil }

// serviceFixture is a LocalService of an agent, each of whose launches yields the same fake job.
type serviceFixture struct {
	t       *testing.T
	service *LocalService
	job     *fakeServedJob
	// launching runs inside each launch.
	launching func() error
	warnings  chan error
}

func runServiceTest(t *testing.T, test func(*testing.T, *serviceFixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &serviceFixture{
			t:         t,
			job:       &fakeServedJob{exit: make(chan int), during: func() {}},
			launching: func() error { return nil },
			warnings:  make(chan error, 8),
		}
		defer close(f.job.exit)
		config := Config{Name: "node1", Restarts: true, Warn: func(err error) { f.warnings <- err }}
		config.Rules = diagnose.NewRules()
		f.service = NewLocalService(config, true)
		f.service.startJob = func(int, []string, []string) (nodeAttempt, int, error) {
			if err := f.launching(); err != nil {
				return nil, 127, err
			}
			f.job.note("start")
			return f.job, 0, nil
		}
		test(t, f)
	})
}

func (f *serviceFixture) start() {
	f.service.StartInBackground(1)
	synctest.Wait()
}

// startBlocked begins a launch that hangs until release is called.
func (f *serviceFixture) startBlocked() (release func()) {
	released := make(chan struct{})
	f.launching = func() error {
		<-released
		return nil
	}
	f.start()
	return func() { close(released) }
}

func (f *serviceFixture) wantNotes(want ...string) {
	f.t.Helper()
	synctest.Wait()
	if !slices.Equal(f.job.notes, want) {
		f.t.Errorf("the job has seen %q, want %q", f.job.notes, want)
	}
}

func (f *serviceFixture) status(call StatusCall) Status {
	f.t.Helper()
	status, err := f.service.Status(f.t.Context(), call)
	if err != nil {
		f.t.Fatal(err)
	}
	return status
}

func TestServiceDoesARepeatedCallOnce(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.start()
		call := Call{Attempt: 1, ID: 1}
		for range 2 {
			_, lookErr := f.service.Look(t.Context(), LookCall{Call: call})
			_, collectErr := f.service.Collect(t.Context(), CollectCall{Call: call})
			_, probeErr := f.service.Probe(t.Context(), ProbeCall{Call: call})
			signalErr := f.service.Signal(t.Context(), SignalCall{Call: call, Signal: syscall.SIGUSR1})
			if err := errors.Join(lookErr, collectErr, probeErr, signalErr); err != nil {
				t.Fatal(err)
			}
		}
		f.wantNotes("start", "look", "collect", "probe", syscall.SIGUSR1.String())
	})
}

func TestServiceLaunchesOnlyAfterThePreviousAttempt(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.start()
		if f.service.Launch(t.Context(), Call{Attempt: 2}) == nil {
			t.Error("attempt 2 has started beside attempt 1")
		}
		f.job.exit <- 1
		synctest.Wait()
		for range 2 {
			if err := f.service.Launch(t.Context(), Call{Attempt: 2}); err != nil {
				t.Error(err)
			}
		}
		if f.service.Kill(t.Context(), KillCall{Call: Call{Attempt: 1}}) == nil {
			t.Error("a late kill of attempt 1 was not refused")
		}
		f.wantNotes("start", "kill leftovers", "close", "start")
	})
}

func TestServiceCallEndsAtItsDeadlineAndKeepsItsResult(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		unblock := make(chan struct{})
		f.job.during = func() { <-unblock }
		f.start()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		call := ProbeCall{Call: Call{Attempt: 1, ID: 1}}
		if _, err := f.service.Probe(ctx, call); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the error is %v", err)
		}
		close(unblock)
		if _, err := f.service.Probe(t.Context(), call); err != nil {
			t.Error(err)
		}
		f.wantNotes("start", "probe")
	})
}

func TestServicePanicCostsOnlyItsAnswer(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		guard.ReportPanics(func(string) {})
		f.job.during = func() { panic("on purpose") }
		f.start()
		call := Call{Attempt: 1, ID: 1}
		_, lookErr := f.service.Look(t.Context(), LookCall{Call: call})
		_, collectErr := f.service.Collect(t.Context(), CollectCall{Call: call})
		_, probeErr := f.service.Probe(t.Context(), ProbeCall{Call: call})
		for _, err := range []error{lookErr, collectErr, probeErr} {
			if !errors.Is(err, errCallPanicked) {
				t.Errorf("the error is %v", err)
			}
		}
		if status := f.status(StatusCall{}); status.Attempt != 1 || !status.ProgressUnread {
			t.Errorf("the status is %+v", status)
		}
	})
}

func TestServiceStatusWaitsForAChange(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.start()
		began := time.Now()
		first := f.status(StatusCall{Wait: time.Hour})
		second := f.status(StatusCall{Wait: time.Hour, After: first.Sequence})
		time.AfterFunc(time.Minute, func() { f.job.exit <- 3 })
		third := f.status(StatusCall{Wait: time.Hour, After: second.Sequence})
		if waited := time.Since(began); waited != time.Hour+time.Minute || third.Exit == nil || third.Exit.Code != 3 {
			t.Errorf("after %v the status is %+v", waited, third)
		}
	})
}

func TestServiceStatusTellsOfEarlierSteps(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.job.progress = []machine.Progressed{{Kind: machine.ProgressStep, Step: 5}, {Kind: machine.ProgressOutput}}
		f.start()
		lost := f.status(StatusCall{})
		next := f.status(StatusCall{})
		if lost.NewSteps() != 1 || next.NewSteps() != 0 || next.Steps != 1 || next.EarlierStep.Step != 5 {
			t.Errorf("the statuses are %+v and %+v", lost, next)
		}
	})
}

func TestServicePassesASignalFromBothRoutesOnce(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.start()
		f.service.ForwardSignal(syscall.SIGTERM)
		_ = f.service.Signal(t.Context(), SignalCall{Call: Call{ID: 1}, Signal: syscall.SIGTERM})
		f.wantNotes("start", "terminated")
		<-time.After(sameSignalWindow)
		_ = f.service.Signal(t.Context(), SignalCall{Call: Call{ID: 2}, Signal: syscall.SIGTERM})
		f.job.exit <- 143
		f.wantNotes("start", "terminated", "terminated") // The leftovers are spared, since they may be saving.

		_ = f.service.Launch(t.Context(), Call{Attempt: 2})
		f.wantNotes("start", "terminated", "terminated", "close")
		if status := f.status(StatusCall{}); status.Exit.Code != 143 || status.CancelledBy != syscall.SIGTERM {
			t.Errorf("the attempt after the signal has the status %+v", status)
		}
	})
}

func TestServiceHoldsSignalsAndKillsForASlowLaunch(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		release := f.startBlocked()
		f.service.ForwardSignal(syscall.SIGUSR1)
		_ = f.service.Kill(t.Context(), KillCall{Call: Call{Attempt: 1}})
		if reply, _ := f.service.Look(t.Context(), LookCall{Call: Call{Attempt: 1, ID: 1}}); !reply.Launching {
			t.Error("the look does not tell of the launch")
		}
		release()
		f.wantNotes("start", syscall.SIGUSR1.String(), "kill")
	})
}

func TestServiceGivesUpABlockedLaunch(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		release := f.startBlocked()
		f.service.ForwardSignal(syscall.SIGTERM)
		if warning := <-f.warnings; !strings.Contains(warning.Error(), "its launch is blocked") {
			t.Errorf("the warning is %q", warning)
		}
		if status := f.status(StatusCall{}); !status.LaunchBlocked || status.Exit.Code != 143 || status.Result == nil {
			t.Errorf("the status is %+v", status)
		}
		release()
		f.wantNotes("start", "close")
	})
}

func TestServiceReturnsTheErrorOfALaunch(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.launching = func() error { return os.ErrNotExist }
		code, err := f.service.Start(1, []string{"missing"}, nil)
		if code != 127 || !errors.Is(err, os.ErrNotExist) || f.service.State().Status.Result == nil {
			t.Errorf("the launch has returned %d and %v", code, err)
		}
	})
}

func TestServiceThatOnlyObservesEndsNothing(t *testing.T) {
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.service.config.Restarts = false
		f.start()
		if f.service.Abandon("its attempt is over") {
			t.Error("the command was abandoned")
		}
		f.job.exit <- 0
		f.wantNotes("start", "release")
	})
}

func TestServiceSavesItsStacksAtAKill(t *testing.T) {
	dir := t.TempDir()
	runServiceTest(t, func(t *testing.T, f *serviceFixture) {
		f.start()
		call := Call{Attempt: 1, ID: 1}
		_, _ = f.service.Look(t.Context(), LookCall{Call: call})
		_ = f.service.Kill(t.Context(), KillCall{Call: call, RunDir: dir})
		f.wantNotes("start", "look", "kill")
		saved, _ := filepath.Glob(filepath.Join(dir, "nodes", "attempt-1-node1-*.txt"))
		if len(saved) != 1 || !f.service.State().Killed {
			t.Errorf("the kill has saved %q", saved)
		}
	})
}
