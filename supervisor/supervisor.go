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

	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/output"
	"stepwatch/supervisor/record"
)

const (
	tick = 100 * time.Millisecond
	// flushPatience is how long the end of a run waits for a disk or a reader.
	flushPatience = 5 * time.Second
)

// Config is all that a user can set.
type Config struct {
	Machine machine.Config
	Node    node.Config
	Cordon  cordon.Config
	// Ledger names the restart budget among those of the job, if it is to be stored. Rerun means that an
	// earlier run may have stored it.
	Ledger               string
	Rerun                bool
	OnCordon, OnIncident string
	Dir                  string
	Verbose              bool
}

type supervisor struct {
	config  Config
	began   time.Time
	machine *machine.Machine
	node    *node.Node
	record  *record.Writer
	log     *zap.SugaredLogger

	ctx   context.Context // ends with the run
	inbox chan func()
	// hooks are the user's commands that are still running. farewell ends if we are told not to wait for them.
	hooks    sync.WaitGroup
	farewell context.Context

	*attempt                                               // the current one, or nil between two
	incident                              *record.Incident // the one that is open
	epochs                                *restart.Epochs  // the last that were known
	slowRankKnown, rewindKnown, cancelled bool
	exitCode                              *int
	// These say how the job leaves a bad node.
	cordoned *record.Incident
	requeue  *cordon.Requeue
}

// Run supervises a job to its end, and returns the exit code.
func Run(config Config) int {
	signals := make(chan os.Signal, 64)
	node.Notify(signals)
	signal.Notify(signals, unix.SIGWINCH, unix.SIGCONT)
	// A closed stderr must not kill us. Ignoring the signal would pass that on to our children.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)

	ctx, cancel := context.WithCancel(context.Background())
	s := &supervisor{config: config, began: time.Now(), machine: machine.New(config.Machine), ctx: ctx, inbox: make(chan func(), 64)}
	s.config.Node.Stdout, s.config.Node.Stderr = output.Sinks(1, 2)
	s.config.Node.Warn = func(err error) { s.tell(err.Error()) }
	s.node = node.New(s.config.Node)
	log, flush := newLog(s.config.Node.Stderr, config.Verbose)
	s.log = log
	s.record = record.Create(config.Dir, func(err error) { log.Warn(report.Plain(err.Error())) })
	s.record.Append(record.Event{
		Kind: record.RunStarted, Format: record.Format, Command: config.Node.Command, Host: config.Node.Name, PID: os.Getpid(),
	})

	var hurry context.CancelFunc
	s.farewell, hurry = context.WithCancel(ctx)
	s.loop(signals)

	s.sumUpRETURNN()
	s.closeAttempt()
	if s.cordoned != nil {
		s.hooks.Go(func() { s.leave(s.farewell, *s.cordoned) })
	}
	s.awaitHooks(signals, hurry)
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
	flush(flushPatience)
	if s.requeue != nil { // this comes last, since Slurm then ends us and whatever takes our output
		ctx, cancel := context.WithTimeout(context.Background(), cordon.SchedulerPatience)
		defer cancel()
		if err := s.requeue.Run(ctx); err != nil {
			log.Warn(report.Plain(err.Error()))
			flush(flushPatience)
		}
	}
	return *s.exitCode
}

func (s *supervisor) loop(signals <-chan os.Signal) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	s.handle(machine.Ticked{})
	for s.exitCode == nil {
		select {
		case <-ticker.C:
			s.poll()
			s.handle(machine.Ticked{})
		case sig := <-signals:
			s.signalled(sig.(syscall.Signal))
		case f := <-s.inbox:
			f()
		}
	}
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

func (s *supervisor) handle(event machine.Event) {
	for _, effect := range s.machine.Handle(time.Since(s.began), event) {
		switch e := effect.(type) {
		case machine.Check:
			s.check()
		case machine.Claim:
			s.claim()
		case machine.Launch:
			s.launch(e.Attempt)
		case machine.Look:
			s.look(e.Fresh)
		case machine.Warn:
			s.warnOfStall(e)
		case machine.Snapshot:
			s.snapshot(e.Trouble)
		case machine.Kill:
			s.kill(e.Leftovers)
		case machine.Release:
			s.job.Release()
		case machine.Probe:
			s.probe(e.Cause)
		case machine.Conclude:
			s.conclude(e)
		case machine.Finish:
			s.exitCode = &e.Code
		}
	}
}

func (s *supervisor) signalled(sig syscall.Signal) {
	var job *node.Attempt
	if s.attempt != nil {
		job = s.job
	}
	if sig == unix.SIGWINCH || sig == unix.SIGCONT { // the window may have changed while we were stopped
		if job != nil {
			job.Resize()
		}
		return
	}
	if !job.Signal(sig) {
		return
	}
	s.note(record.Event{Kind: record.Signalled, Message: "received " + unix.SignalName(sig)})
	switch {
	case sig != unix.SIGUSR1 && sig != unix.SIGUSR2:
		s.cancelled = true
		s.handle(machine.Cancelled{Signal: int(sig)})
	case job == nil || s.over:
		s.warn(fmt.Sprintf("%s came between two attempts, and reached nobody", unix.SignalName(sig)))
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
