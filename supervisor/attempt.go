package supervisor

import (
	"cmp"
	"context"
	"sync"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/secret"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

// attempt is the loop's view of one start of the job. Other goroutines may use the fields of the first group.
type attempt struct {
	number  int
	onNodes clusterAttempt
	// ctx ends when the job's processes are gone.
	ctx    context.Context
	cancel context.CancelFunc
	// compactor is used by one look at a time.
	compactor *evidence.Compactor
	// saveRequestMu is held while the job is being asked for a checkpoint.
	saveRequestMu sync.Mutex

	launchedAt time.Time
	// controlPath is the socket for "stepwatch dump" and "stepwatch restart", or is empty.
	controlPath string
	progress    progressTracker
	// stepSource and survey are what the nodes have last reported.
	stepSource node.StepSource
	survey     node.Survey
	// warm is what the nodes have last reported under --warm-restart. startedWarm holds for any node, at any time.
	warm        cluster.WarmUpdate
	startedWarm bool
	// phaseTimeout and faultSeen are what the machine has last been told of the job's phases and of its hardware.
	phaseTimeout *time.Duration
	faultSeen    bool
	// origin is the number of steps that were done before the first step of the latest ranks, or nil if that is
	// unknown.
	origin         *int64
	originRecorded bool
	// savingReport is what the nodes have last reported. rescuesUnderWay counts the rescues that have not returned.
	savingReport    node.SavingReport
	rescuesUnderWay int
	// rescue is the outcome of the last rescue, or nil.
	rescue *record.Rescue
	// halfWritten lists the checkpoints that the attempt has left half written, until the user has been told of them.
	halfWritten []restart.HalfWritten
	// exitCode is nil until the command has exited, and processesGone is false until its descendants have too.
	exitCode      *int
	processesGone bool
}

func (a *attempt) forAttempt() machine.ForAttempt { return machine.ForAttempt{Attempt: a.number} }

// lastOutput returns the last lines that the job has printed on the leader's node.
func (a *attempt) lastOutput() []string {
	if local := a.onNodes.Local(); local != nil {
		return local.Output()
	}
	return nil
}

// jobIsRunning reports whether an attempt has begun, and still has processes.
func (r *run) jobIsRunning() bool { return r.attempt != nil && !r.attempt.processesGone }

func (r *run) closeAttempt() {
	if r.attempt != nil {
		r.attempt.cancel()
		r.attempt = nil
	}
}

// awaitEnd tells the loop of the exit of an attempt's command, and then of the end of its last process. It runs on
// a goroutine.
func (r *run) awaitEnd(a *attempt) {
	const task = "explaining the job's exit"
	// This default stays after a panic. Nothing then shows that the attempt's processes are gone.
	result := cluster.AttemptResult{CannotRestartReason: "after an internal error, the job may still have processes"}
	guard.Run(task, func() {
		if code, exited := a.onNodes.AwaitExit(); exited {
			r.postFor(a, func() {
				a.exitCode = &code
				r.handle(machine.Exited{ForAttempt: a.forAttempt(), Code: code})
			})
		}
		result = a.onNodes.AwaitResult()
	})
	var exit diagnose.ExitJudgement
	judged := guard.Run(task, func() { exit = r.rules.JudgeEnding(result.Ending) })
	if !judged {
		guard.Run(task, func() { exit = result.Ending.JudgeWithoutRules() })
	}
	a.saveRequestMu.Lock() // This waits for a running rescue, so that the incident has its outcome.
	defer a.saveRequestMu.Unlock()
	r.postFor(a, func() { r.handleProcessesGone(result, exit) })
}

// handleProcessesGone tells the record and the machine that the attempt's processes are gone.
func (r *run) handleProcessesGone(result cluster.AttemptResult, exit diagnose.ExitJudgement) {
	a := r.attempt
	r.pollProgress() // The last steps may have come after the last tick.
	a.cancel()
	a.processesGone = true
	progress := &a.progress
	if progress.steppedSinceLaunch() && progress.lastStepAt.After(progress.firstStepAt) {
		r.appendEvent(record.Event{Kind: record.Progressed, Step: progress.step, Time: progress.lastStepAt})
	}
	r.appendEvent(record.Event{Kind: record.AttemptEnded, Step: progress.step, ExitCode: a.exitCode})
	r.guardReporting("checking where the job resumed", r.recordOriginWhenSettled)
	a.halfWritten = result.HalfWritten
	r.epochs = cmp.Or(result.Resume.Epochs, r.epochs)
	exit = r.incidents.AddEnd(exit, result.Survivors)

	event := machine.ProcessesGone{
		ForAttempt:          a.forAttempt(),
		Survivors:           len(result.Survivors),
		Resume:              result.Resume,
		CannotRestartReason: result.CannotRestartReason,
		HalfWritten:         a.halfWritten,
		StartedWarm:         a.startedWarm,
	}.WithExit(exit)
	event.Resume.Origin = a.origin
	event.Assessment = withRedactedKey(event.Assessment)
	input := evidence.Input{Event: event, Survivors: result.Survivors}
	if len(result.Ending.Nodes) > 0 { // After a panic there are no facts.
		input.Ending = &result.Ending
	}
	r.handleInput(input)

	if r.exitCode != nil {
		for _, survivor := range r.incidents.UnreportedSurvivors() {
			r.warn(report.Survivor(survivor))
		}
	}
}

// withRedactedKey redacts an assessment's FailureKey, which quotes the job's output. The restart budget stores that
// key redacted, and after a requeue the stored key must equal the key of the same failure.
func withRedactedKey(assessment diagnose.Assessment) diagnose.Assessment {
	assessment.FailureKey = secret.Redact(assessment.FailureKey)
	return assessment
}
