package supervisor

// This file ends a run whose loop is over: it works out the outcome, runs the --on-exit command, and requeues the job.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/machine"
)

// maxRequeueDelay is how long a requeue waits for the --on-exit command, which Slurm ends soon after that requeue.
const maxRequeueDelay = 20 * time.Second

// ending is all that decides the outcome of a run.
type ending struct {
	exitCode int
	// cancelled means that a signal told the run to end while the loop was still running.
	cancelled bool
	// timeLimit says how Slurm's time limit has ended the run, or is empty.
	timeLimit string
	// requeues means that the job is about to be requeued. requeueProblem says why that did not happen after all.
	requeues       bool
	requeueProblem string
	// lastIncident is nil if the run had no incident. endedByIncident means that the last attempt has ended with that
	// incident.
	lastIncident    *record.Incident
	endedByIncident bool
	// lastExit explains the exit of the last attempt's command.
	lastExit diagnose.Diagnosis
	attempts int
	step     *int64
}

// noteEnding gathers what is known when the loop has just ended.
func (r *run) noteEnding(exitCode int) ending {
	e := ending{
		exitCode:     exitCode,
		cancelled:    r.cancelled,
		lastIncident: r.lastIncident,
		lastExit:     r.incidents.ExitDiagnosis(),
		attempts:     r.attemptCount,
	}
	if last := r.lastIncident; last != nil {
		// Under --observe, a job may go on after a stall. It never goes on after a crash.
		e.endedByIncident = last.Action == record.ActionStop || last.Action == record.ActionCordon && exitCode != 0 ||
			last.Action == record.ActionNone && last.Trigger == string(diagnose.TriggerCrashed)
		e.endedByIncident = e.endedByIncident && last.Attempt >= r.attemptCount
	}
	if r.attempt != nil {
		e.step = r.attempt.progress.step
	}
	return e
}

// completeEnding completes the ending with what the follow-ups have found out, and announces any requeue.
func (r *run) completeEnding(e *ending) {
	e.timeLimit = r.timeLimit.reported
	switch {
	case r.requeue == nil:
		// A scheduler's TERM may reach the job some time before it reaches stepwatch.
		e.cancelled = e.cancelled || r.cancelled && e.exitCode == 128+int(unix.SIGTERM)
	case r.cancelled:
		e.cancelled = true
		e.requeueProblem = r.cancelledRequeue().Error()
		r.warn(e.requeueProblem)
	case r.requeue.Exclude != "":
		e.requeues = true
		r.warn(fmt.Sprintf("requeueing job %s, away from %s", r.requeue.Job, r.requeue.Exclude))
	default:
		e.requeues = true
		r.warn("requeueing job " + r.requeue.Job)
	}
}

// outcome takes the first case that applies. The time limit comes before a cancellation, because Slurm ends a job at
// its limit with SIGTERM.
func (e ending) outcome() record.Outcome {
	hasStalled := e.endedByIncident && e.lastIncident.Trigger != string(diagnose.TriggerCrashed)
	switch {
	case e.requeues:
		return record.OutcomeRequeued
	case e.timeLimit != "":
		return record.OutcomeTimeLimit
	case e.cancelled:
		return record.OutcomeCancelled
	case e.endedByIncident && e.lastIncident.Action == record.ActionCordon, e.startedOnBadNode():
		return record.OutcomeCordoned
	case hasStalled:
		return record.OutcomeStalled
	case e.endedByIncident || e.exitCode != 0:
		return record.OutcomeFailed
	}
	return record.OutcomeFinished
}

// startedOnBadNode reports whether the run has ended before its first attempt, because of its node.
func (e ending) startedOnBadNode() bool { return e.exitCode == machine.ExitCordoned && e.attempts == 0 }

// lastError returns the cause and the text of the run's last error. The exit of a command that fails before its first
// step has an error, but may have no incident.
func (e ending) lastError() (cause diagnose.Cause, text string) {
	last := e.lastExit
	if e.endedByIncident || e.outcome() != record.OutcomeFailed {
		last = diagnose.Diagnosis{}
		if e.lastIncident != nil {
			last = e.lastIncident.Diagnosis
		}
	}
	return last.Cause, cmp.Or(last.Error, last.Summary)
}

// summary tells of the end in one line.
func (e ending) summary(job *record.SlurmJob, length time.Duration) string {
	subject := "the job"
	if job != nil {
		subject = fmt.Sprintf("job %s (%s)", job.ID, job.Name)
	}
	verbs := map[record.Outcome]string{
		record.OutcomeFinished:  "has finished",
		record.OutcomeFailed:    fmt.Sprintf("has failed with exit code %d", e.exitCode),
		record.OutcomeStalled:   "has stalled and was not restarted",
		record.OutcomeCordoned:  "has ended on a bad node",
		record.OutcomeRequeued:  "is being requeued",
		record.OutcomeTimeLimit: "has run into its time limit",
		record.OutcomeCancelled: "was cancelled",
	}
	text := fmt.Sprintf("%s %s after %s", subject, verbs[e.outcome()], report.Duration(length))
	if e.step != nil {
		text += fmt.Sprintf(", at step %d", *e.step)
	}
	if e.attempts > 1 {
		text += fmt.Sprintf(", in attempt %d", e.attempts)
	}
	switch {
	case e.timeLimit != "":
		text += ": " + e.timeLimit
	case e.endedByIncident:
		text += ": " + e.lastIncident.Summary
	case e.outcome() == record.OutcomeFailed && e.lastExit.Summary != "":
		text += ": " + e.lastExit.Summary
	case e.startedOnBadNode():
		text += ": its node is on your list of bad nodes"
	case e.lastIncident != nil:
		text += "; its last incident was: " + e.lastIncident.Summary
	}
	if e.requeueProblem != "" {
		text += "; " + e.requeueProblem
	}
	return text
}

func (r *run) exitNotification(e ending) notification {
	cause, lastError := e.lastError()
	exit := record.Redacted(record.Exit{
		Format:       record.Format,
		Outcome:      e.outcome(),
		ExitCode:     e.exitCode,
		Summary:      e.summary(currentSlurmJob(), time.Since(r.started)),
		Error:        lastError,
		Command:      r.config.Cluster.Node.Command,
		Host:         r.host,
		Dir:          r.record.Dir(),
		Slurm:        currentSlurmJob(),
		Started:      r.started,
		Ended:        time.Now(),
		Attempts:     e.attempts,
		Step:         e.step,
		Incidents:    maps.Clone(r.status.incidentCounts),
		LastIncident: e.lastIncident,
	})
	return notification{
		event:    "exit",
		shell:    r.config.Commands.OnExit,
		document: exit,
		variables: map[string]any{
			"STEPWATCH_OUTCOME":   exit.Outcome,
			"STEPWATCH_EXIT_CODE": exit.ExitCode,
			"STEPWATCH_CAUSE":     cause,
			"STEPWATCH_ERROR":     exit.Error,
		},
		node:    exit.Host,
		attempt: exit.Attempts,
		summary: exit.Summary,
	}
}

// runOnExitAndRequeue runs the --on-exit command, and requeues the job if that is planned. The requeue comes last,
// since Slurm then ends stepwatch and the reader of its output.
func (r *run) runOnExitAndRequeue(e ending) {
	if r.config.Commands.OnExit == "" && !e.requeues {
		return
	}
	r.record.Flush(flushTimeout) // The command may read the record.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	// The loop is over, and no attempt is current any more, so the commands may call warn from their goroutines.
	var commands sync.WaitGroup
	start := func(n notification) { commands.Go(func() { r.notify(ctx, n, r.warn) }) }
	startOnExit := func() {
		// An agent without a leader has seen only its own node, and the job may have many such agents.
		if r.config.Commands.OnExit != "" && !r.isLeaderlessAgent() {
			r.guardReporting("running the --on-exit command", func() { start(r.exitNotification(e)) })
		}
	}

	startOnExit()
	if e.requeues {
		r.awaitCommands(&commands, cancel, time.After(r.requeueDelay()))
		r.log.flush()
		if err := r.runRequeue(); err != nil {
			r.warn(err.Error())
			e.requeues = false
			e.requeueProblem = err.Error()
			e.cancelled = r.cancelled
			r.recordOutcome(e.outcome())
			startOnExit()
			// After a cordon, --on-incident has already run.
			if r.requeue.Exclude == "" && !r.cancelled {
				incident := r.incidentOfMissingRequeue(err.Error())
				start(incidentNotification("incident", r.config.Commands.OnIncident, incident))
			}
		}
	}
	r.awaitCommands(&commands, cancel, nil)
}

// requeueDelay leaves most of the time before Slurm's limit to the requeue itself.
func (r *run) requeueDelay() time.Duration {
	if r.timeLimit.end.IsZero() {
		return maxRequeueDelay
	}
	return min(time.Until(r.timeLimit.end)/3, maxRequeueDelay)
}

func (r *run) cancelledRequeue() error {
	return fmt.Errorf("job %s is not requeued after all, because stepwatch was told to exit", r.requeue.Job)
}

func (r *run) runRequeue() error {
	if r.cancelled {
		return r.cancelledRequeue()
	}
	ctx, cancel := context.WithTimeout(context.Background(), cordon.SchedulerTimeout)
	defer cancel()
	return r.requeue.Run(ctx)
}

// awaitCommands waits until the commands have ended, or until the deadline. Ctrl-C ends the commands. TERM does not,
// because a scheduler may send TERM more than once, and the user wants to hear of a cancelled job too.
func (r *run) awaitCommands(commands *sync.WaitGroup, cancel context.CancelFunc, deadline <-chan time.Time) {
	done := make(chan struct{})
	go func() {
		commands.Wait()
		close(done)
	}()
	for {
		select {
		case <-done:
			return
		case <-deadline:
			return
		case sig := <-r.signals:
			r.cancelled = r.cancelled || sig == unix.SIGTERM || sig == unix.SIGINT
			if sig == unix.SIGINT {
				cancel()
			}
		}
	}
}
