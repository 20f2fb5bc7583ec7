package supervisor

import (
	"context"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/incident"
	"stepwatch/supervisor/machine"
)

// run is the state of a leader, from the check of its node to its exit. The fields belong to the loop's goroutine,
// unless they never change or are said to be safe.
type run struct {
	config  Config
	rules   *diagnose.Rules
	host    string
	started time.Time
	signals <-chan os.Signal
	log     *logger
	nodes   nodes
	record  *record.Writer
	// leaderIsBack is set only for an agent that has lost its leader, and supervises its own node meanwhile.
	leaderIsBack func() bool

	// ctx ends with the run. inbox holds the functions that other goroutines have posted for the loop to call.
	ctx    context.Context
	cancel context.CancelFunc
	inbox  chan func()

	machine *machine.Machine
	// recorder passes every event on to the machine, and keeps the evidence.
	recorder *evidence.Recorder
	pauses   evidence.Pauses
	// memoryReleasedAt is the last time at which the end of a pause has released memory.
	memoryReleasedAt time.Time
	// incidents builds the incidents of the latest attempt.
	incidents *incident.Builder
	// lastIncident is the run's latest closed incident without its processes, or nil.
	lastIncident *record.Incident

	// launching is the launch that has not returned yet, or nil.
	launching *pendingLaunch
	// attempt is the current attempt. It is nil before the first attempt, and during and after a failed launch.
	attempt *attempt
	// attemptCount counts the attempts that have begun.
	attemptCount int
	// epochs is what was last known of RETURNN's epochs. It is nil for other jobs.
	epochs *restart.Epochs

	// followUps counts the cordons and the user's commands that are under way. followUpsCtx ends if the user does not
	// want to wait for those.
	followUps       sync.WaitGroup
	followUpsCtx    context.Context
	cancelFollowUps context.CancelFunc

	status statusOutputs
	panics panicState
	// warned lists the warnings that a run gives only once.
	warned struct{ slowRank, noResume, unreadableStacks, missingHook, ranksOutOfSight, nanLoss bool }
	// warningSentAt has the last call of the --on-warning command for each kind of warning.
	warningSentAt map[record.WarningKind]time.Time
	// warmNotes has the notes on the standby that the record has already.
	warmNotes []string
	// unreadableLooks counts the looks in a row at which the reader of stacks has failed.
	unreadableLooks int

	// settingAside counts the moves of half-written checkpoints that the next launch must wait for.
	settingAside sync.WaitGroup
	timeLimit    timeLimit
	slowdowns    slowdownWatch

	// cancelled means that a signal has told the run to end.
	cancelled bool
	// requeue puts the job back in the queue when the run has ended. It is nil otherwise.
	requeue *cordon.Requeue
	// exitCode is nil until the run is over.
	exitCode *int
}

func newRun(config Config, signals <-chan os.Signal, log *logger) *run {
	r := &run{
		config:  config,
		rules:   config.Cluster.Node.Rules,
		host:    config.Cluster.Node.Name,
		started: time.Now(),
		signals: signals,
		log:     log,
		inbox:   make(chan func(), 64),
		machine: machine.New(config.Machine),
	}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.followUpsCtx, r.cancelFollowUps = context.WithCancel(r.ctx)
	r.recorder = evidence.NewRecorder(r.machine, evidence.Run{
		Version: config.Cluster.Version, Host: r.host, Started: r.started, Config: config.Machine,
		UserRules: config.Cluster.Node.Rules.UserRules(),
	})
	r.incidents = incident.NewBuilder(r.host, 0, r.started)
	r.slowdowns = newSlowdownWatch(config.Machine.Timeout)
	r.timeLimit.askedAbout = map[syscall.Signal]bool{}
	r.warningSentAt = map[record.WarningKind]time.Time{}
	r.status.incidentCounts = map[string]int{}
	r.status.nextAt = r.started.Add(statusPeriod / 4)
	return r
}

// isLeaderlessAgent reports whether this is an agent that has lost its leader, and supervises its own node.
func (r *run) isLeaderlessAgent() bool { return r.leaderIsBack != nil }

// lead supervises the job on the given nodes until the run is over. It also returns, with over false, when the leader
// of a leaderless agent is back.
func (r *run) lead(nodes nodes) (exitCode int, over bool) {
	r.nodes = nodes
	r.openRecord()
	stopServing := r.serveMetrics()
	defer stopServing()

	r.watchTimeLimit()
	r.loop()

	if r.exitCode != nil {
		exitCode = *r.exitCode
	}
	r.guardReporting("summing up the run", r.sumUpRETURNN)
	r.guardReporting("publishing the status", r.exportFinalMetrics)
	r.guardReporting("reporting a half-written checkpoint", r.reportHalfWrittenAtExit)
	end := r.noteEnding(exitCode)
	r.closeAttempt()
	r.awaitFollowUps()
	r.guardReporting("reporting the time limit", r.reportTimeLimit)
	// The peers are dismissed after the requeue, because a scheduler may end the job as soon as one peer has exited.
	defer nodes.Close(exitCode)
	r.completeEnding(&end)
	r.cancel()
	r.recordEnd(end.outcome())
	r.runOnExitAndRequeue(end)
	r.closeRecord()
	return exitCode, r.exitCode != nil
}

// sumUpRETURNN prints the summary that RETURNN's own train proc manager would.
func (r *run) sumUpRETURNN() {
	if r.epochs == nil || r.epochs.UnmanagedReason != "" {
		return
	}
	const summary = "RETURNN: latest epoch %d of %d, starts %d, run time %s"
	r.warn(fmt.Sprintf(summary, r.epochs.After, r.epochs.Final, r.attemptCount, report.Duration(time.Since(r.started))))
}

// warn prints a message, and adds the message to the run's log.
func (r *run) warn(message string) {
	r.log.warn(message)
	r.appendEvent(record.Event{Kind: record.Warned, Message: message})
}
