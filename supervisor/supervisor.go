// Package supervisor is the event loop of a run. It feeds the machine with what the node senses, and
// carries out the machine's effects. The loop itself never waits: whatever takes time runs on a
// goroutine, and comes back through the inbox.
package supervisor

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"stepwatch/report"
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
	Dir     string
	Verbose bool
}

type supervisor struct {
	config  Config
	host    string
	began   time.Time
	machine *machine.Machine
	record  *record.Writer
	log     *zap.SugaredLogger

	ctx   context.Context // ends with the run
	inbox chan func()

	*attempt      // the current one, or nil between two
	slowRankKnown bool
	exitCode      *int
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
	s.host, _ = os.Hostname()
	s.config.Node.Stdout, s.config.Node.Stderr = output.Sinks(1, 2)
	s.config.Node.Warn = func(err error) { s.post(func() { s.warn(err.Error()) }) }
	log, flush := newLog(s.config.Node.Stderr, config.Verbose)
	s.log = log
	s.record = record.Create(config.Dir, func(err error) { log.Warn(report.Plain(err.Error())) })
	s.record.Append(record.Event{
		Kind: record.RunStarted, Format: record.Format, Command: config.Node.Command, Host: s.host, PID: os.Getpid(),
	})

	s.loop(signals)

	cancel()
	s.closeAttempt()
	if err := s.config.Node.Stdout.Lost(); err != nil {
		s.warn("some of the job's output could not be written: " + err.Error())
	}
	s.record.Append(record.Event{Kind: record.RunEnded, ExitCode: s.exitCode})
	s.record.Close(flushPatience)
	flush(flushPatience)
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

// post runs f on the loop. It is for other goroutines, and for the loop only while a launch is under way.
func (s *supervisor) post(f func()) {
	select {
	case s.inbox <- f:
	case <-s.ctx.Done():
	}
}

func (s *supervisor) handle(event machine.Event) {
	for _, effect := range s.machine.Handle(time.Since(s.began), event) {
		switch e := effect.(type) {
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
			s.probe()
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
