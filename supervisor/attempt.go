package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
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
	fatal   probes.Fault    // the fault of the hardware that ends it
	remains cluster.AttemptResult
	exit    diagnose.ExitJudgement
}

func (a *attempt) of() machine.ForAttempt { return machine.ForAttempt{Attempt: a.number} }

// later runs work on a goroutine, and then what it returns on the loop, unless the attempt is history by then.
func (s *supervisor) later(work func(*attempt) func()) {
	a := s.attempt
	guard.Go("watching the job", func() { s.postFor(a, work(a)) })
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
	guard.Run("reading the job's progress", s.takeNews)
	if s.failures.newPanics() {
		s.handle(machine.SensingFailed{ForAttempt: s.of()})
	}
}

func (s *supervisor) takeNews() {
	news := s.job.Poll()
	phase := news.Phase
	s.origin = news.Origin
	now := time.Now()
	for _, progress := range news.Progress {
		s.board.note(progress, now)
		if progress.Kind >= machine.ProgressBar {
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
		s.handle(machine.PhaseChanged{ForAttempt: s.of(), Timeout: phase})
	}
	s.guardReport("checking where the job resumed", s.judgeOrigin)
	if !s.fatal.Found() && news.Fatal.Found() {
		s.fatal = news.Fatal
		s.handle(machine.Faulted{ForAttempt: s.of()})
	}
	if news.Signal != 0 && !node.Ends(news.Signal) {
		s.handle(machine.Notified{})
	} else if news.Signal != 0 && !s.cancelled { // one peer's end is the end of all
		s.signalled(news.Signal)
	}
}

func (s *supervisor) look(fresh bool) {
	s.later(func(a *attempt) func() {
		var look diagnose.Look
		guard.Run("looking at the job", func() { look = a.job.Look(a.ctx, fresh) })
		judgement := s.judge(look)
		seen, work := s.incidentOf(a, judgement), judgement.Work
		seen.Work = work.Reason
		return func() {
			s.log.Debug(report.Plain(fmt.Sprintf("look: %v %s; if it stays so, %s: %s", work.Activity, work.Reason, seen.Cause, seen.Summary)))
			a.seen = seen
			s.countReaderFailure(judgement.ReaderError)
			s.poll() // a step during the look outranks it
			s.handle(machine.Looked{ForAttempt: a.of(), Activity: work.Activity, IdleRanks: work.IdleRanks, Assessment: verdictOf(seen.Diagnosis)})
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
		s.attempt.kill(cluster.KillOptions{Leftovers: true, Stepped: s.step != nil})
		return
	}
	incident := *s.open()
	s.later(func(a *attempt) func() {
		var collected []record.Collected
		s.guardReport("running the --collect command", func() { collected = s.collect(a, incident) })
		return func() {
			if s.incident != nil { // or the job has ended by itself meanwhile, and that is all dealt with
				s.incident.Collected = collected
				a.kill(cluster.KillOptions{RunDir: s.record.Dir(), Cause: incident.Cause, Stepped: a.step != nil})
			}
		}
	})
}

func (a *attempt) kill(request cluster.KillOptions) {
	guard.Go("ending the job", func() { a.job.Kill(request) })
}

func (s *supervisor) emptied(remains cluster.AttemptResult, exit diagnose.ExitJudgement) {
	s.poll()
	s.end()
	s.over, s.remains, s.exit = true, remains, exit
	if s.step != nil && s.lastStep.After(s.firstStep) {
		s.note(record.Event{Kind: record.Progressed, Step: s.step, Time: s.lastStep})
	}
	s.note(record.Event{Kind: record.AttemptEnded, Step: s.step, ExitCode: s.code})
	s.guardReport("checking where the job resumed", s.judgeOrigin)
	remains.Resume.Origin, s.epochs = s.origin, cmp.Or(remains.Resume.Epochs, s.epochs)
	s.handle(machine.ProcessesGone{
		ForAttempt: s.of(), Survivors: len(remains.Survivors), Assessment: verdictOf(exit.Diagnosis), EndedFromOutside: exit.EndedFromOutside, Resume: remains.Resume,
		CannotRestartReason: remains.CannotRestartReason,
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
		incident := s.incidentOf(a, s.judge(a.job.Snapshot(a.ctx)))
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
	s.postFor(a, func() { s.handle(machine.RestartRequested{ForAttempt: a.of()}) })
	return nil, nil
}

func (s *supervisor) judge(look diagnose.Look) diagnose.Judgement {
	judgement := diagnose.Judgement{Diagnosis: diagnose.Diagnosis{Cause: diagnose.Unknown, Summary: "the diagnosis has failed"}}
	guard.Run("diagnosing the job", func() { judgement = s.config.Node.Rules.JudgeLook(look) })
	return judgement
}

func (s *supervisor) incidentOf(a *attempt, judgement diagnose.Judgement) record.Incident {
	incident := record.NewIncident(judgement.Diagnosis, judgement.Processes)
	incident.Attempt, incident.Host, incident.Phases = a.job.Number(), cmp.Or(judgement.Diagnosis.Node, s.config.Node.Name), judgement.Phases
	return incident
}
