package supervisor

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/output"
	"stepwatch/supervisor/replay"
	"stepwatch/supervisor/slowdown"
)

// The tests run the real loop, machine, rules and record over fake nodes, on the fake clock of testing/synctest.

// script is what a fake job does in one attempt. It runs on a goroutine, and the job hangs when it returns.
type script func(j *fakeJob)

// fakeNodes runs one script for each attempt.
type fakeNodes struct {
	rules   *diagnose.Rules
	scripts []script
	// beforeLaunch and afterFailure are what the health checks find.
	beforeLaunch, afterFailure host.Report
	// launchBlocked makes Launch wait until the channel is closed.
	launchBlocked chan struct{}

	mu      sync.Mutex
	current *fakeJob
}

func (n *fakeNodes) Check(context.Context) host.Report { return n.beforeLaunch }
func (n *fakeNodes) ReplaceNodes([]string) bool        { return false }
func (n *fakeNodes) ReplacedNodes() []string           { return nil }
func (n *fakeNodes) Close(int)                         {}

func (*fakeNodes) StartNextCold() {}

func (n *fakeNodes) Launch(number int) (clusterAttempt, int, error) {
	if n.launchBlocked != nil {
		<-n.launchBlocked
	}
	if number > len(n.scripts) {
		return nil, 127, fmt.Errorf("cannot run attempt %d", number)
	}
	j := &fakeJob{nodes: n, number: number, exited: make(chan struct{})}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.current = j
	go n.scripts[number-1](j)
	return j, 0, nil
}

func (n *fakeNodes) Signal(sig syscall.Signal) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.current != nil {
		n.current.exit(128 + int(sig))
	}
	return true
}

// fakeJob has two ranks. Rank 0 always waits in all_reduce, and rank 1 sleeps at a line of train.py.
type fakeJob struct {
	nodes   *fakeNodes
	number  int
	tracker *diagnose.WorkTracker
	exited  chan struct{}

	mu       sync.Mutex
	update   cluster.JobUpdate
	step     int64
	line     int
	errors   []diagnose.ErrorLine
	exitCode *int
	stopped  bool
	// snapshots counts how often the stacks have been read.
	snapshots int
	// lookPanics makes every look panic.
	lookPanics bool
	// resultPanics makes the wait for the attempt's result panic.
	resultPanics bool
	// lookHangs makes every look last as long as the attempt.
	lookHangs bool
}

func (j *fakeJob) locked(change func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change()
}

// train makes one step a second.
func (j *fakeJob) train(steps int) { j.trainAtPace(steps, time.Second) }

func (j *fakeJob) trainAtPace(steps int, stepTime time.Duration) {
	for range steps {
		time.Sleep(stepTime)
		j.locked(func() {
			j.step++
			step := machine.Progressed{Kind: machine.ProgressStep, Step: j.step}
			step.Attempt = j.number
			j.update.Progress = append(j.update.Progress, step)
			j.update.Counts = slowdown.Counts{Counter: "beats", Steps: j.step}
		})
	}
}

// evaluate makes no step, but rank 1 reaches a new line every second.
func (j *fakeJob) evaluate(duration time.Duration) {
	for range duration / time.Second {
		time.Sleep(time.Second)
		j.locked(func() { j.line++ })
	}
}

func (j *fakeJob) fail(message string) {
	j.locked(func() { j.errors = []diagnose.ErrorLine{{Rank: 1, Text: message}} })
	j.exit(1)
}

func (j *fakeJob) exit(code int) {
	j.locked(func() {
		if j.exitCode == nil {
			j.exitCode = &code
			close(j.exited)
		}
	})
}

func (j *fakeJob) Poll() (update cluster.JobUpdate) {
	j.locked(func() {
		update = j.update
		j.update.Progress = nil
	})
	return update
}

func (j *fakeJob) Look(ctx context.Context, fresh bool) diagnose.Look {
	var hangs bool
	j.locked(func() { hangs = j.lookHangs })
	if hangs {
		<-ctx.Done()
	}
	if fresh || j.tracker == nil {
		j.tracker = j.nodes.rules.NewWorkTracker()
	}
	look := j.Snapshot(ctx)
	look.Nodes[0].WholeSample = true
	look.Nodes[0].Work = j.tracker.Observe(look.Nodes[0].Sample)
	return look
}

func (j *fakeJob) Snapshot(context.Context) diagnose.Look {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.snapshots++
	if j.lookPanics {
		panic("on purpose")
	}
	rank := func(number int, frames ...stacks.Frame) stacks.Process {
		pid := 100 + number
		state := "S"
		if j.stopped {
			state = "T"
		}
		main := stacks.Thread{ID: pid, State: state, Frames: frames}
		return stacks.Process{PID: pid, Rank: number, Name: "python", State: state, Threads: []stacks.Thread{main}}
	}
	const c10d = "/home/ada/venv/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py"
	const script = "/home/ada/train.py"
	evidence := diagnose.Sample{Time: time.Now(), WorldSize: 2, LocalSize: 2, Processes: []stacks.Process{
		rank(0, stacks.Frame{Function: "all_reduce", File: c10d, Line: 9}, stacks.Frame{File: script, Line: 3}),
		rank(1, stacks.Frame{Function: "load", File: script, Line: 10 + j.line}),
	}}
	return diagnose.Look{Nodes: []diagnose.NodeLook{{Name: "gpu-17", Answered: true, Sample: evidence}}}
}

func (j *fakeJob) AwaitExit() (int, bool) {
	<-j.exited
	return *j.exitCode, true
}

func (j *fakeJob) AwaitResult() cluster.AttemptResult {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.resultPanics {
		panic("on purpose")
	}
	exit := diagnose.ExitEvidence{Code: *j.exitCode, Sample: diagnose.Sample{Errors: j.errors}}
	return cluster.AttemptResult{Ending: diagnose.Ending{Nodes: []diagnose.NodeEnding{{Name: "gpu-17", Exit: &exit}}}}
}

func (j *fakeJob) Ranks() map[int]node.RankStatus {
	return map[int]node.RankStatus{0: {Node: "gpu-17"}, 1: {Node: "gpu-17"}}
}

func (j *fakeJob) Number() int                                       { return j.number }
func (j *fakeJob) Local() *node.Attempt                              { return nil }
func (j *fakeJob) Pace(context.Context) map[int]diagnose.PythonState { return nil }
func (j *fakeJob) Kill(cluster.KillOptions)                          { j.exit(143) }
func (j *fakeJob) Release()                                          {}
func (j *fakeJob) Probe(diagnose.Cause, bool) host.Report            { return j.nodes.afterFailure }

func (j *fakeJob) EndSaving(bool)            {}
func (j *fakeJob) AwaitStep(context.Context) {}

func (j *fakeJob) Rescue(context.Context, cluster.RescueOptions) *record.Rescue { return nil }

func (j *fakeJob) SignalToSave(context.Context, node.SaveRequest) cluster.SignalOutcome {
	return cluster.SignalOutcome{}
}

func (j *fakeJob) Collect(
	context.Context, diagnose.Cause, []stacks.Process, func([]stacks.Process) []byte,
) []record.Collected {
	return nil
}

func failedCheck() host.Report {
	finding := probes.Finding{Check: host.UserCheck, Verdict: probes.Unhealthy, Reason: "failed", Message: "fan 2"}
	return host.Report{Checks: []probes.Finding{finding}}
}

// fixture is one run over fake nodes. Change config and nodes before lead.
type fixture struct {
	t       *testing.T
	config  Config
	nodes   *fakeNodes
	signals chan os.Signal
	// printed and record are set by lead.
	printed string
	record  *record.Run
}

func newFixture(t *testing.T, scripts ...script) *fixture {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	t.Setenv("SLURM_JOB_ID", "")
	rules := diagnose.NewRules()
	config := Config{
		Cluster: cluster.Config{Node: node.Config{Name: "gpu-17", Rules: rules, Command: []string{"train"}}},
		Machine: machine.Config{
			Timeout:        5 * time.Minute,
			StartupTimeout: 30 * time.Minute,
			BusyTimeout:    2 * time.Hour,
			Policy:         restart.Policy{MaxRestarts: 3},
		},
		Cordon: cordon.Config{Mode: cordon.Avoid, For: time.Hour, MaxCordons: 3, Job: "test"},
		Dir:    t.TempDir(),
	}
	config.Cluster.Node.Stdout = &output.Sink{}
	nodes := &fakeNodes{rules: rules, scripts: scripts}
	return &fixture{t: t, config: config, nodes: nodes, signals: make(chan os.Signal, 1)}
}

// lead runs the loop to its end, checks the exit code, and reads the record.
func (f *fixture) lead(wantCode int) {
	f.t.Helper()
	f.leadWithoutReading(wantCode)
	var err error
	f.record, err = record.Read(f.config.Dir)
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) leadWithoutReading(wantCode int) {
	f.t.Helper()
	var printed strings.Builder
	log := newLogger(func(text []byte) { printed.Write(text) }, f.config.Verbose)
	code, _ := newRun(f.config, f.signals, log).lead(f.nodes)
	close(log.queue)
	f.printed = printed.String()
	if code != wantCode {
		f.t.Errorf("the exit code is %d, want %d; the run printed:\n%s", code, wantCode, f.printed)
	}
}

// wantReplays checks that each evidence file of the run replays to the run's own outcome, with nothing assumed. Each
// line of want is a file's name and that outcome.
func (f *fixture) wantReplays(want ...string) map[string]replay.Result {
	f.t.Helper()
	files, err := record.FindEvidence(f.record.Dir)
	if err != nil {
		f.t.Fatal(err)
	}
	results := map[string]replay.Result{}
	var got []string
	for _, file := range files {
		result, err := replay.FromFile(diagnose.NewRules(), file.Path)
		if err != nil || !result.Same || len(result.Notes) > 0 {
			f.t.Errorf("the replay differs from the run: %v\n%s", err, result.Text(file.Name))
		}
		results[file.Name] = result
		got = append(got, file.Name+": "+result.Outcome.String())
	}
	if strings.Join(got, "\n") != strings.Join(want, "\n") {
		f.t.Errorf("the outcomes are\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	return results
}

func (f *fixture) wantPrinted(texts ...string) {
	f.t.Helper()
	for _, text := range texts {
		if !strings.Contains(f.printed, text) {
			f.t.Errorf("the run has not printed %q, but:\n%s", text, f.printed)
		}
	}
}
