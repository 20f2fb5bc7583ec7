package doctor

// This file runs the tiny job through a user's command, under a "stepwatch run" of its own, and observes that run.

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/supervisor/control"
)

const (
	trialPollInterval = 100 * time.Millisecond
	// dumpInterval is the time between two dumps, for as long as no process of the tiny job has been found.
	dumpInterval = 5 * time.Second
	// lateTaskTimeout is how long doctor waits for the next task to start. The tiny job lives longer than that.
	lateTaskTimeout = time.Minute
	// heartbeatTimeout is how long a heartbeat may take to show in the run's status.
	heartbeatTimeout = 15 * time.Second
	// settleTime is longer than the time between two writes of the status, and than an agent takes to join.
	settleTime = 3 * time.Second
	// exitTimeout is how long the run gets to end its job.
	exitTimeout = 30 * time.Second
)

// keptVariables are the only STEPWATCH_ variables that the trial inherits. Any other, or the config file, could start
// the user's own commands, such as --on-exit, or could change what is tried.
var keptVariables = []string{"STEPWATCH_NODE_NAME", "STEPWATCH_LEADER"}

// observation is all that a trial has seen.
type observation struct {
	// reports has a line from each task whose output has come through.
	reports []taskReport
	// heartbeats has the status of each rank whose heartbeat has arrived.
	heartbeats []record.RankStatus
	// processes has the tiny job's processes that stepwatch has found below itself or its agents.
	processes []stacks.Process
	// otherJobStepped means that a program other than the tiny job has made training steps.
	otherJobStepped bool
	// exitCode is set if the run has ended by itself.
	exitCode *int
	// killProblem says what has gone wrong as the job was ended, or is empty.
	killProblem string
	lastOutput  []string
	warnings    []string
}

// startedTasks returns how many tasks of the tiny job have shown up in any way.
func (o *observation) startedTasks() int {
	return max(len(o.reports), len(o.heartbeats), len(o.processes))
}

func (o *observation) started() bool { return o.startedTasks() > 0 }

// expectedTasks returns how many tasks the command should have started.
func (o *observation) expectedTasks() int {
	count := max(o.startedTasks(), 1)
	for _, report := range o.reports {
		count = max(count, report.taskCount())
	}
	return count
}

// tasksWithSocket counts the tasks that have reported this state of their socket.
func (o *observation) tasksWithSocket(state string) int {
	count := 0
	for _, report := range o.reports {
		if report.Socket == state {
			count++
		}
	}
	return count
}

// isComplete reports whether waiting would show no more. quiet is the time since the last report or heartbeat.
func (o *observation) isComplete(quiet time.Duration) bool {
	switch {
	case len(o.reports) == 0: // The wrapper may hold the output back.
		return len(o.heartbeats) > 0 && quiet > settleTime
	case max(len(o.reports), len(o.heartbeats)) < o.expectedTasks():
		return quiet > lateTaskTimeout
	case len(o.heartbeats) < o.tasksWithSocket(socketConnected):
		return quiet > heartbeatTimeout
	}
	return true
}

// trial is a running "stepwatch run".
type trial struct {
	// dir holds the run's state folder and its record, and is removed at the end.
	dir    string
	tree   *proc.Tree
	output *trialOutput
	seen   observation
}

// startTrial starts the run below a keeper, which ends the run and removes its folder if doctor is killed.
func startTrial(command []string) (*trial, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("cannot find the stepwatch binary: %w", err)
	}
	dir, err := os.MkdirTemp("", "stepwatch-doctor-")
	if err != nil {
		return nil, fmt.Errorf("cannot make a temporary folder: %w", err)
	}
	t := &trial{dir: dir}
	if err := t.start(self, command); err != nil {
		_ = os.RemoveAll(dir)
		return nil, err
	}
	return t, nil
}

func (t *trial) start(self string, command []string) error {
	// The progress bar of an image that is being pulled must not count as a step.
	rules := filepath.Join(t.dir, "rules")
	if err := os.WriteFile(rules, []byte("progress ignore .\n"), 0o600); err != nil {
		return err
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer writer.Close()
	t.output = readTrialOutput(reader)
	run := []string{
		self, "run", "--dir", t.runDir(), "--rules", rules, "--nodes", "1", "--max-restarts", "0", "--cordon", "off",
		"--timeout", "0", "--busy-timeout", "0", "--reap-timeout", "10", "--",
	}
	t.tree, err = proc.Start(proc.Job{
		Argv:    append(run, command...),
		Env:     t.environment(),
		Stdout:  writer,
		Stderr:  writer,
		TempDir: t.dir,
		Marker:  t.stateVariable(),
		Warn:    func(error) {},
	})
	return err
}

func (t *trial) runDir() string { return filepath.Join(t.dir, "run") }

// stateVariable keeps the run from becoming the user's latest one.
func (t *trial) stateVariable() string { return "XDG_STATE_HOME=" + filepath.Join(t.dir, "state") }

func (t *trial) environment() []string {
	environ := slices.DeleteFunc(proc.EnvironForChildren(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		isSetting := strings.HasPrefix(name, "STEPWATCH_") && !slices.Contains(keptVariables, name)
		return isSetting || name == "XDG_STATE_HOME"
	})
	return append(environ, t.stateVariable(), "STEPWATCH_CONFIG="+os.DevNull)
}

// watch observes the run until nothing more is to be seen, the run has ended, or ctx ends. It waits for the first sign
// of the job for startTimeout, or for ever if that is 0.
func (t *trial) watch(ctx context.Context, startTimeout time.Duration) {
	began := time.Now()
	lastUpdate := began
	lastDump := began
	for !t.endsWithin(trialPollInterval) && ctx.Err() == nil {
		if t.readUpdates() {
			lastUpdate = time.Now()
		}
		switch {
		case t.seen.otherJobStepped, !t.seen.started() && startTimeout > 0 && time.Since(began) > startTimeout:
			return
		case t.seen.isComplete(time.Since(lastUpdate)):
			t.findAllProcesses(ctx)
			return
		case len(t.seen.processes) == 0 && time.Since(lastDump) > dumpInterval:
			t.findProcesses()
			lastDump = time.Now()
		}
	}
	if t.endsWithin(0) {
		t.seen.exitCode = new(proc.ExitCode(t.tree.Status()))
	}
}

// endsWithin reports whether the run has exited, and waits up to timeout for that.
func (t *trial) endsWithin(timeout time.Duration) bool {
	select {
	case <-t.tree.Exited():
	case <-time.After(timeout):
	}
	select {
	case <-t.tree.Exited():
		return true
	default:
		return false
	}
}

// readUpdates reads the run's output and status, and reports whether a further task has been heard from.
func (t *trial) readUpdates() bool {
	before := len(t.seen.reports) + len(t.seen.heartbeats)
	t.seen.reports = t.output.taskReports()
	if run, err := record.Read(t.runDir()); err == nil {
		status := run.Status(nil)
		heartbeats := slices.DeleteFunc(status.Ranks, func(rank record.RankStatus) bool {
			return rank.Step == nil || !isTinyJobStep(*rank.Step)
		})
		if len(heartbeats) > len(t.seen.heartbeats) {
			t.seen.heartbeats = heartbeats
		}
		t.seen.otherJobStepped = status.Step != nil && !isTinyJobStep(*status.Step) && !t.seen.started()
	}
	return len(t.seen.reports)+len(t.seen.heartbeats) > before
}

// send gives a command to the run, as "stepwatch dump" does. It returns nil if there is no answer.
func (t *trial) send(command control.Command) *record.Incident {
	run, err := record.Read(t.runDir())
	if err != nil {
		return nil
	}
	incident, _ := control.Send(run, command)
	return incident
}

func (t *trial) findProcesses() {
	dump := t.send(control.Dump)
	if dump == nil {
		return
	}
	found := slices.DeleteFunc(dump.Processes, func(process stacks.Process) bool {
		return process.Name != tinyJobProcessName && !hasPythonStack(process)
	})
	if len(found) >= len(t.seen.processes) {
		t.seen.processes = found
	}
}

// findAllProcesses dumps the job until every task shows up, since the tasks' agents take a moment to join.
func (t *trial) findAllProcesses(ctx context.Context) {
	deadline := time.Now().Add(settleTime)
	for {
		t.findProcesses()
		isLate := time.Now().After(deadline)
		if len(t.seen.processes) >= t.seen.expectedTasks() || isLate || ctx.Err() != nil || t.endsWithin(settleTime/4) {
			return
		}
	}
}

// finish ends the run, removes all that it has left, and returns what was seen.
func (t *trial) finish() observation {
	if t.seen.exitCode == nil {
		t.seen.lastOutput = t.output.lastLines()
		t.endRun()
	}
	run, err := record.Read(t.runDir())
	if err != nil {
		run = &record.Run{}
	}
	t.tree.Kill(time.Second, checkTimeout, func() {})
	t.tree.Close()
	t.output.close()
	_ = os.RemoveAll(t.dir)

	t.seen.reports = t.output.taskReports()
	t.seen.warnings = t.output.warningLines()
	if t.seen.exitCode != nil {
		t.seen.lastOutput = t.output.lastLines()
	}
	for _, incident := range run.Incidents {
		if len(incident.Survivors) > 0 {
			t.seen.killProblem = "a process of the job has survived SIGKILL"
		}
	}
	return t.seen
}

// endRun sends TERM, on which srun leaves the queue and Docker stops its container. If a wrapper does not pass the
// signal on, endRun asks for a restart, which kills the job as after a stall. No second attempt follows, because the
// run has had TERM.
func (t *trial) endRun() {
	if run, err := proc.Find(t.tree.PID()); err == nil && !t.endsWithin(0) {
		run.Signal(syscall.SIGTERM)
	}
	if t.endsWithin(settleTime) {
		return
	}
	t.send(control.Restart)
	if !t.endsWithin(exitTimeout) {
		t.seen.killProblem = fmt.Sprintf("the job was still running %v after the kill", exitTimeout)
	}
}
