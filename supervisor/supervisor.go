// Package supervisor is the event loop of a run. It feeds the machine with what the node senses, and
// carries out the machine's effects. The loop itself never waits: whatever takes time runs on a
// goroutine, and comes back through the inbox.
package supervisor

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/output"
)

const (
	tick = 100 * time.Millisecond
	// flushPatience is how long the end of a run waits for a disk or a reader.
	flushPatience = 5 * time.Second
)

// Config is all that a user can set.
type Config struct {
	cluster.Config
	Machine machine.Config
	Cordon  cordon.Config
	// Ledger names the restart budget among those of the job, if it is to be stored. Rerun means that an
	// earlier run may have stored it.
	Ledger                      string
	Rerun                       bool
	OnCordon, OnIncident        string
	MetricsAddress, MetricsFile string
	Dir                         string
	Verbose                     bool
}

type supervisor struct {
	config  Config
	signals <-chan os.Signal
	log     *zap.SugaredLogger
	flush   func(patience time.Duration)
	// relieved is set for an agent that stands in for its leader, and reports whether that is back.
	relieved func() bool

	began    time.Time
	machine  *machine.Machine
	nodes    *cluster.Leader
	record   *record.Writer
	audience audience

	ctx   context.Context // ends with the run
	inbox chan func()
	// hooks are the cordons and the user's commands that are under way. farewell ends if we are told not
	// to wait for them.
	hooks    sync.WaitGroup
	farewell context.Context

	*attempt                  // the current one, or nil between two
	incident *record.Incident // the one that is open
	epochs   *restart.Epochs  // the last that were known
	requeue  *cordon.Requeue  // by which the job leaves a bad node
	exitCode *int
	// number is the number of the latest attempt that has begun. It stays valid after a failed launch, when
	// attempt is nil.
	number int

	launching *pendingLaunch // the launch that has not returned, or nil
	failures  failures

	slowRankKnown, rewindKnown, cancelled bool
}

// Run supervises a job to its end, and returns the exit code.
func Run(config Config) int {
	err := node.Prepare()
	if err != nil {
		fmt.Fprintln(os.Stderr, "stepwatch:", err)
		return exitOwnError
	}
	signals := make(chan os.Signal, 64)
	node.Notify(signals)
	signal.Notify(signals, unix.SIGWINCH, unix.SIGCONT)
	// A closed stderr must not kill us. Ignoring the signal would pass that on to our children.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)

	s := &supervisor{config: config, signals: signals}
	s.config.Node.Rules = diagnose.NewRules()
	s.config.Node.Stdout, s.config.Node.Stderr = output.Sinks(1, 2)
	s.log, s.flush = newLog(s.config.Node.Stderr, config.Verbose)
	guard.ReportPanics(func(message string) { s.log.Warn(report.Plain(message)) })
	if !config.Role.Leads() {
		defer s.flush(flushPatience)
		return s.follow()
	}
	s.config.Node.Warn = func(err error) { s.tell(err.Error()) }
	code, _ := s.lead(cluster.NewLeader(s.config.Config))
	return code
}

// lead is the run of a leader. It is over, unless we were relieved.
func (s *supervisor) lead(nodes *cluster.Leader) (code int, over bool) {
	var cancel, hurry context.CancelFunc
	s.ctx, cancel = context.WithCancel(context.Background())
	s.farewell, hurry = context.WithCancel(s.ctx)
	s.began, s.machine, s.nodes, s.inbox = time.Now(), machine.New(s.config.Machine), nodes, make(chan func(), 64)
	s.record = record.Create(s.config.Dir, s.relieved == nil, func(err error) { s.log.Warn(report.Plain(err.Error())) })
	machineID, birth := node.Identity()
	s.record.Append(record.Event{
		Kind: record.RunStarted, Format: record.Format, Command: s.config.Node.Command, Host: s.config.Node.Name, PID: os.Getpid(),
		Machine: machineID, Birth: birth,
	})
	s.audience.incidents, s.audience.next = map[string]int{}, s.began.Add(statusPeriod/4)
	defer s.serveMetrics()()

	s.loop()

	if over = s.exitCode != nil; over {
		code = *s.exitCode
	}
	s.guardReport("summing up the run", s.sumUpRETURNN)
	s.guardReport("publishing the status", s.exportEnd)
	s.closeAttempt()
	s.awaitHooks(hurry)
	defer nodes.Close(code) // after the requeue: a scheduler may end us as soon as one peer has exited
	if s.cancelled {
		s.requeue = nil
	} else if s.requeue != nil {
		s.warn(fmt.Sprintf("requeueing job %s, away from %s", s.requeue.Job, s.requeue.Exclude))
	}
	cancel()
	if err := s.config.Node.Stdout.Lost(); err != nil {
		s.warn("some of the job's output could not be written: " + err.Error())
	}
	s.record.Append(record.Event{Kind: record.RunEnded, ExitCode: s.exitCode})
	s.record.Close(flushPatience)
	s.flush(flushPatience)
	if s.requeue != nil { // this comes last, since Slurm then ends us and whatever takes our output
		ctx, cancel := context.WithTimeout(context.Background(), cordon.SchedulerPatience)
		defer cancel()
		if err := s.requeue.Run(ctx); err != nil {
			s.log.Warn(report.Plain(err.Error()))
			s.flush(flushPatience)
		}
	}
	return code, over
}

func (s *supervisor) loop() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	s.handle(machine.Ticked{})
	for s.exitCode == nil {
		select {
		case <-ticker.C:
			if s.relieved != nil && s.launching == nil && s.relieved() && s.machine.Watching() {
				return
			}
			s.guardLoop(s.ticked)
		case sig := <-s.signals:
			guard.Run("passing on a signal", func() { s.signalled(sig.(syscall.Signal)) })
		case f := <-s.inbox:
			s.guardLoop(f)
		}
	}
}

func (s *supervisor) ticked() {
	if s.launching != nil {
		s.watchLaunch()
	} else {
		s.poll()
		s.handle(machine.Ticked{})
	}
	s.guardReport("publishing the status", s.publish)
}

// tell is warn for any goroutine. It never blocks.
func (s *supervisor) tell(message string) {
	f := func() { s.warn(message) }
	select {
	case s.inbox <- f:
	default:
		go s.post(f)
	}
}

// post runs f on the loop. It is for other goroutines.
func (s *supervisor) post(f func()) {
	select {
	case s.inbox <- f:
	case <-s.ctx.Done():
	}
}

// handle gives an event to the machine, and carries out the effects. During a launch there is no attempt
// for an effect to act on, so the event waits.
func (s *supervisor) handle(event machine.Event) {
	if s.launching != nil {
		s.launching.events = append(s.launching.events, event)
		return
	}
	for _, effect := range s.machine.Handle(time.Since(s.began), event) {
		s.guardLoop(func() { s.carryOut(effect) })
	}
}

func (s *supervisor) carryOut(effect machine.Effect) {
	switch e := effect.(type) {
	case machine.Check:
		s.check()
	case machine.ReserveCordon:
		s.claim()
	case machine.Launch:
		s.launch(e.Attempt)
	case machine.Look:
		s.look(e.Fresh)
	case machine.Warn:
		s.guardReport("reporting a stall", func() { s.warnOfStall(e) })
	case machine.OpenIncident:
		s.guardReport("reporting a stall", func() { s.snapshot(e.Detection) })
	case machine.Kill:
		s.kill(e.Leftovers)
	case machine.Release:
		s.job.Release()
	case machine.Probe:
		s.probe(e.Cause)
	case machine.CloseIncident:
		s.guardReport("reporting an incident", func() { s.conclude(e) })
	case machine.Finish:
		s.exitCode = &e.Code
	}
}

func (s *supervisor) signalled(sig syscall.Signal) {
	if sig == unix.SIGWINCH || sig == unix.SIGCONT { // the window may have changed while we were stopped
		if s.attempt != nil && s.job.Local() != nil {
			s.job.Local().Resize()
		}
		return
	}
	if !s.nodes.Signal(sig) {
		return
	}
	s.note(record.Event{Kind: record.Signalled, Message: "received " + diagnose.DescribeExit(0, sig)})
	switch {
	case node.Ends(sig):
		s.cancelled = true
		s.cancelLaunch(sig)
		s.handle(machine.Cancelled{Signal: int(sig)})
	case s.launching == nil && (s.attempt == nil || s.over):
		s.warn(fmt.Sprintf("%s came between two attempts, and reached nobody", diagnose.DescribeExit(0, sig)))
	default:
		s.handle(machine.Notified{})
	}
}

// note logs an event of the current attempt.
func (s *supervisor) note(event record.Event) {
	if s.attempt != nil {
		event.Attempt = s.number
	}
	s.record.Append(event)
}

// warn tells the user and the record.
func (s *supervisor) warn(message string) {
	s.log.Warn(report.Plain(message))
	s.note(record.Event{Kind: record.Warned, Message: message})
}
