package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/report"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/record"
)

// attempt is the loop's view of one start of the job.
type attempt struct {
	number int
	job    *cluster.Attempt
	ctx    context.Context // ends with the job's processes
	end    context.CancelFunc
	// controlPath is the socket for dump and restart, or is empty.
	controlPath string

	step, origin                  *int64
	phase                         *time.Duration
	code                          *int
	launched, firstStep, lastStep time.Time
	board                         board
	originJudged                  bool
	over                          bool // its processes are gone

	seen    record.Incident // what the last look would make of it
	fatal   string          // the fault of the hardware that ends it
	remains cluster.Remains
}

func (a *attempt) of() machine.Of { return machine.Of{Attempt: a.number} }

// later runs work on a goroutine, and then what it returns on the loop, unless the attempt is history by then.
func (s *supervisor) later(work func(*attempt) func()) {
	a := s.attempt
	probes.Go("watching the job", func() { s.postFor(a, work(a)) })
}

func (s *supervisor) postFor(a *attempt, f func()) {
	s.post(func() {
		if s.attempt == a {
			f()
		}
	})
}

func (s *supervisor) closeAttempt() {
	if s.attempt == nil {
		return
	}
	s.end()
	s.attempt = nil
}

// poll hands the job's progress to the machine, and tells the machine if a panic may have hidden some
// progress.
func (s *supervisor) poll() {
	if s.attempt == nil || s.over {
		return
	}
	probes.Guard("reading the job's progress", s.takeNews)
	if s.failures.newPanics() {
		s.handle(machine.SensingFailed{Of: s.of()})
	}
}

func (s *supervisor) takeNews() {
	news := s.job.Poll()
	phase := news.Phase
	s.origin = news.Origin
	now := time.Now()
	for _, progress := range news.Progress {
		s.board.note(progress, now)
		if progress.Sign >= machine.Bar {
			if s.step == nil {
				s.firstStep = now
				s.note(record.Event{Kind: record.FirstStep, Step: &progress.Step, Time: now})
				s.log.Debugf("first step, number %d", progress.Step)
				s.watchPace()
			}
			s.step, s.lastStep = &progress.Step, now
		}
		s.handle(progress)
	}
	if (phase == nil) != (s.phase == nil) || phase != nil && *phase != *s.phase {
		s.phase = phase
		s.handle(machine.PhaseChanged{Of: s.of(), Timeout: phase})
	}
	s.guardReport("checking where the job resumed", s.judgeOrigin)
	if s.fatal == "" && news.Fatal != "" {
		s.fatal = news.Fatal
		s.handle(machine.Faulted{Of: s.of()})
	}
	if news.Signal != 0 && !node.Ends(news.Signal) {
		s.handle(machine.Notified{})
	} else if news.Signal != 0 && !s.cancelled { // one peer's end is the end of all
		s.signalled(news.Signal)
	}
}

func (s *supervisor) look(fresh bool) {
	s.later(func(a *attempt) func() {
		var seen record.Incident
		var work diagnose.Work
		finished := probes.Guard("looking at the job", func() { seen, work = a.job.Look(a.ctx, cluster.Request{Fresh: fresh}) })
		switch {
		case !finished:
			return func() {
				s.poll()
				s.handle(machine.Looked{Of: a.of(), Activity: diagnose.Unseen})
			}
		case work.Activity == diagnose.Suspended:
		case work.Activity == diagnose.Idle && readerFailure(seen) != "":
			work = diagnose.Work{Activity: diagnose.Working, Reason: "its stacks cannot be read, so it may be working"}
		case seen.HeldUp:
			work.Activity = diagnose.HeldUp
		case seen.Elsewhere && work.Activity == diagnose.Idle:
			work = diagnose.Work{Activity: diagnose.Working, Reason: "ranks on other nodes may be"}
		}
		seen.Work = work.Reason
		return func() {
			s.log.Debug(report.Plain(fmt.Sprintf("look: %v %s; if it stays so, %s: %s", work.Activity, work.Reason, seen.Cause, seen.Summary)))
			a.seen = seen
			s.countReaderFailure(readerFailure(seen))
			s.poll() // a step during the look outranks it
			s.handle(machine.Looked{Of: a.of(), Activity: work.Activity, IdleRanks: work.IdleRanks, Verdict: verdictOf(seen.Diagnosis)})
		}
	})
}

func (a *attempt) output() []string {
	if local := a.job.Local(); local != nil {
		return local.Output()
	}
	return nil
}

func (s *supervisor) kill(leftovers bool) {
	if leftovers {
		s.attempt.kill(cluster.Request{Leftovers: true, Stepped: s.step != nil})
		return
	}
	incident := *s.open()
	s.later(func(a *attempt) func() {
		var collected []record.Collected
		s.guardReport("running the --collect command", func() { collected = a.job.Collect(a.ctx, incident) })
		return func() {
			if s.incident != nil { // or the job has ended by itself meanwhile, and that is all dealt with
				s.incident.Collected = collected
				a.kill(cluster.Request{Dir: s.record.Dir(), Cause: incident.Cause, Stepped: a.step != nil})
			}
		}
	})
}

func (a *attempt) kill(request cluster.Request) {
	probes.Go("ending the job", func() { a.job.Kill(request) })
}

func (s *supervisor) emptied(remains cluster.Remains) {
	s.poll()
	s.end()
	s.over, s.remains = true, remains
	if s.step != nil && s.lastStep.After(s.firstStep) {
		s.note(record.Event{Kind: record.Progressed, Step: s.step, Time: s.lastStep})
	}
	s.note(record.Event{Kind: record.AttemptEnded, Step: s.step, ExitCode: s.code})
	s.guardReport("checking where the job resumed", s.judgeOrigin)
	remains.Gains.Origin, s.epochs = s.origin, cmp.Or(remains.Gains.Epochs, s.epochs)
	s.handle(machine.Emptied{
		Of: s.of(), Survivors: len(remains.Survivors), Verdict: verdictOf(remains.Diagnosis), Ended: remains.Ended, Gains: remains.Gains,
		Barred: remains.Barred,
	})
	if s.exitCode != nil { // no incident will tell of them
		for _, p := range s.remains.Survivors {
			s.warn(report.Survivor(p))
		}
	}
}

// obey carries out a user's command. It runs off the loop.
func (s *supervisor) obey(a *attempt, command control.Command) (*record.Incident, error) {
	switch {
	case a.ctx.Err() != nil:
		return nil, errors.New("it is between two attempts")
	case command == control.Dump:
		incident, _ := a.job.Look(a.ctx, cluster.Request{Aside: true})
		step := make(chan *int64, 1)
		s.post(func() { step <- a.step })
		select {
		case incident.Step = <-step:
		case <-a.ctx.Done():
		}
		return new(record.Redacted(incident)), nil
	case command != control.Restart:
		return nil, fmt.Errorf("it does not know the command %q", command)
	case s.config.Machine.Observe:
		return nil, errors.New("it was started with --observe")
	}
	s.postFor(a, func() { s.handle(machine.RestartRequested{Of: a.of()}) })
	return nil, nil
}
