package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"stepwatch/probes/diagnose"
	"stepwatch/report"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/record"
)

// attempt is the loop's view of one start of the job.
type attempt struct {
	number  int
	job     *node.Attempt
	control io.Closer
	ctx     context.Context // ends with the job's processes
	end     context.CancelFunc

	step         *int64
	phase        *time.Duration
	code         *int
	firstStep    time.Time
	originJudged bool
	over         bool // its processes are gone

	seen    record.Incident // what the last look would make of it
	fatal   string          // the fault of the hardware that ends it
	remains node.Remains
}

func (a *attempt) of() machine.Of { return machine.Of{Attempt: a.number} }

// later runs work on a goroutine, and then what it returns on the loop, unless the attempt is history by then.
func (s *supervisor) later(work func(*attempt) func()) {
	a := s.attempt
	go func() { s.postFor(a, work(a)) }()
}

func (s *supervisor) postFor(a *attempt, f func()) {
	s.post(func() {
		if s.attempt == a {
			f()
		}
	})
}

func (s *supervisor) launch(number int) {
	s.closeAttempt()
	job, code, err := s.node.Launch(number)
	if err != nil {
		s.warn(err.Error())
		s.handle(machine.LaunchFailed{Of: machine.Of{Attempt: number}, Code: code})
		return
	}
	a := &attempt{number: number, job: job}
	a.seen = s.examine(a, node.Sample{})
	a.ctx, a.end = context.WithCancel(s.ctx)
	s.attempt = a
	socket := job.Socket("control")
	if socket != "" {
		if a.control, err = control.Serve(socket, func(c control.Command) (*record.Incident, error) { return s.obey(a, c) }); err != nil {
			s.warn(err.Error())
		}
	}
	s.note(record.Event{Kind: record.AttemptStarted, PID: job.PID(), Control: socket})
	s.log.Debugf("attempt %d has pid %d", number, job.PID())

	go func() {
		if code, exited := job.AwaitExit(); exited {
			s.postFor(a, func() {
				a.code = &code
				s.handle(machine.Exited{Of: a.of(), Code: code})
			})
		}
		remains := job.AwaitEmpty()
		s.postFor(a, func() { s.emptied(remains) })
	}()
}

func (s *supervisor) closeAttempt() {
	if s.attempt == nil {
		return
	}
	s.end()
	if s.control != nil {
		s.control.Close()
	}
	s.job.Close()
	s.attempt = nil
}

func (s *supervisor) poll() {
	if s.attempt == nil || s.over {
		return
	}
	news, phase := s.job.Poll()
	for _, progress := range news {
		if progress.Sign >= machine.Bar {
			if s.step == nil {
				s.firstStep = time.Now()
				s.note(record.Event{Kind: record.FirstStep})
				s.log.Debugf("first step, number %d", progress.Step)
				s.watchPace()
			}
			s.step = &progress.Step
		}
		s.handle(progress)
	}
	if (phase == nil) != (s.phase == nil) || phase != nil && *phase != *s.phase {
		s.phase = phase
		s.handle(machine.PhaseChanged{Of: s.of(), Timeout: phase})
	}
	s.judgeOrigin()
	if s.fatal == "" {
		if s.fatal = s.job.Fatal(); s.fatal != "" {
			s.handle(machine.Faulted{Of: s.of()})
		}
	}
}

func (s *supervisor) look(fresh bool) {
	s.later(func(a *attempt) func() {
		sample, work := a.job.Look(a.ctx, fresh)
		seen := s.examine(a, sample)
		switch {
		case work.Activity == diagnose.Suspended:
		case seen.HeldUp:
			work.Activity = diagnose.HeldUp
		case seen.Elsewhere && work.Activity == diagnose.Idle:
			work = diagnose.Work{Activity: diagnose.Working, Reason: "ranks on other nodes may be"}
		}
		seen.Work = work.Reason
		return func() {
			s.log.Debug(report.Plain(fmt.Sprintf("look: %v %s; if it stays so, %s: %s", work.Activity, work.Reason, seen.Cause, seen.Summary)))
			a.seen = seen
			s.poll() // a step during the look outranks it
			s.handle(machine.Looked{Of: a.of(), Activity: work.Activity, IdleRanks: work.IdleRanks, Verdict: seen.Verdict()})
		}
	})
}

// examine diagnoses a sample. It is safe off the loop.
func (s *supervisor) examine(a *attempt, sample node.Sample) record.Incident {
	incident := record.NewIncident(diagnose.Stall(sample.Evidence), sample.Processes)
	incident.Attempt, incident.Host, incident.Phases = a.number, s.config.Node.Name, sample.Phases
	return incident
}

func (s *supervisor) kill(leftovers bool) {
	if leftovers {
		go s.job.Kill(true)
		return
	}
	incident := *s.incident
	s.later(func(a *attempt) func() {
		collected := a.job.Collect(a.ctx, incident)
		return func() {
			if s.incident != nil { // or the job has ended by itself meanwhile, and that is all dealt with
				s.incident.Collected = collected
				go a.job.Kill(false)
			}
		}
	})
}

func (s *supervisor) emptied(remains node.Remains) {
	s.poll()
	s.end()
	s.over, s.remains = true, remains
	s.note(record.Event{Kind: record.AttemptEnded, Step: s.step, ExitCode: s.code})
	s.judgeOrigin()
	remains.Gains.Origin, s.epochs = s.job.Origin(), cmp.Or(remains.Gains.Epochs, s.epochs)
	s.handle(machine.Emptied{
		Of: s.of(), Survivors: len(remains.Survivors), Verdict: remains.Diagnosis.Verdict(), Ended: remains.Ended, Gains: remains.Gains,
	})
	if s.exitCode != nil { // no incident will tell of them
		for _, p := range s.remains.Survivors {
			s.warn(fmt.Sprintf("pid %d (%s) survived SIGKILL, in state %s %s", p.PID, p.Name, p.State, p.Wchan))
		}
	}
}

// obey carries out a user's command. It runs off the loop.
func (s *supervisor) obey(a *attempt, command control.Command) (*record.Incident, error) {
	switch {
	case a.ctx.Err() != nil:
		return nil, errors.New("it is between two attempts")
	case command == control.Dump:
		incident := s.examine(a, a.job.Snapshot(a.ctx))
		step := make(chan *int64, 1)
		s.post(func() { step <- a.step })
		select {
		case incident.Step = <-step:
		case <-a.ctx.Done():
		}
		return &incident, nil
	case command != control.Restart:
		return nil, fmt.Errorf("it does not know the command %q", command)
	case s.config.Machine.Observe:
		return nil, errors.New("it was started with --observe")
	}
	s.postFor(a, func() { s.handle(machine.RestartRequested{Of: a.of()}) })
	return nil, nil
}
