package supervisor

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stepwatch/record"
	"stepwatch/supervisor/machine"
)

const (
	// statusPeriod lies between two writes of the status, and a millisecond more for each rank.
	statusPeriod = 2 * time.Second
	// marks is about how many steps are logged each time that the run's age grows by the factor e.
	marks = 100
)

// meter follows one counter.
type meter struct {
	step  *int64
	moved time.Time
	// The rate is that since an earlier reading, which is renewed now and then.
	readings [2]reading
}

type reading struct {
	step int64
	at   time.Time
}

func (m *meter) count(step int64, now time.Time) {
	const window = 5 * time.Second
	if m.step == nil || step < *m.step {
		m.step, m.readings = new(int64), [2]reading{{step, now}, {step, now}}
	} else if now.Sub(m.readings[1].at) > window {
		m.readings = [2]reading{m.readings[1], {step, now}}
	}
	*m.step = step
}

// read returns a copy of the step. The rate falls once the counter is overdue.
func (m *meter) read(now time.Time) (step *int64, rate float64) {
	if m.step == nil {
		return nil, 0
	}
	steps, took := float64(*m.step-m.readings[0].step), m.moved.Sub(m.readings[0].at).Seconds()
	if steps > 0 && took > 0 {
		rate = steps / max(took, now.Sub(m.readings[0].at).Seconds()-took/steps)
	}
	return new(*m.step), rate
}

// board keeps what an attempt shows to those who watch it.
type board struct {
	job    meter
	ranks  map[int]*meter
	marked time.Time
}

func (b *board) note(p machine.Progressed, now time.Time) {
	if b.job.moved = now; p.Kind >= machine.ProgressBar {
		b.job.count(p.Step, now)
	}
	if b.ranks[p.Rank] == nil {
		b.ranks[p.Rank] = &meter{}
	}
	if b.ranks[p.Rank].moved = now; p.RankStep.Set {
		b.ranks[p.Rank].count(p.RankStep.Value, now)
	}
}

// audience is where the status goes.
type audience struct {
	next      time.Time
	incidents map[string]int
	latest    atomic.Pointer[record.Status]
	// These are about --metrics-file.
	writing sync.Mutex
	failed  bool
}

func (s *supervisor) status() record.Status {
	now := time.Now()
	status := record.Status{Format: record.Format, Time: now, State: record.Starting, Incidents: maps.Clone(s.audience.incidents), Ranks: []record.RankStatus{}}
	if s.attempt == nil {
		return status
	}
	quiet := func(m *meter) float64 { return now.Sub(cmp.Or(m.moved, s.launched)).Seconds() }
	status.Attempt, status.QuietSeconds = s.number, quiet(&s.board.job)
	if status.Step, status.Rate = s.board.job.read(now); s.over || s.incident != nil {
		status.State = record.Restarting
	} else if status.Step != nil {
		status.State = record.Running
	}
	if left, due := s.machine.TimeLeft(); due {
		status.ActionInSeconds = new(left.Seconds())
	}
	seats := s.job.Ranks()
	for number, seat := range seats {
		m := s.board.ranks[number]
		if m == nil && len(seats) == 1 { // a lone rank's steps may come from its output
			m = &s.board.job
		}
		m = cmp.Or(m, &meter{})
		rank := record.RankStatus{Rank: number, Node: seat.Node, Phase: seat.Phase, GPU: seat.GPU, QuietSeconds: quiet(m)}
		rank.Step, rank.Rate = m.read(now)
		status.Ranks = append(status.Ranks, rank)
	}
	step := func(r record.RankStatus) int64 { return *cmp.Or(r.Step, new(int64(-1))) }
	slices.SortFunc(status.Ranks, func(a, b record.RankStatus) int {
		// Ranks report at different moments, so only a gap of seconds is a lag.
		return cmp.Or(cmp.Compare(int(b.QuietSeconds/2), int(a.QuietSeconds/2)), cmp.Compare(step(a), step(b)), a.Rank-b.Rank)
	})
	return status
}

// publish writes the status and the metrics when they are due, and logs the step now and then.
func (s *supervisor) publish() {
	now := time.Now()
	if now.Before(s.audience.next) {
		return
	}
	status := s.status()
	s.audience.next = now.Add(statusPeriod + time.Duration(len(status.Ranks))*time.Millisecond)
	s.record.SaveStatus(status)
	s.export(status)
	if status.Step != nil && s.board.job.moved.After(s.board.marked) && now.Sub(s.board.marked) > now.Sub(s.began)/marks {
		s.board.marked = now
		s.note(record.Event{Kind: record.Progressed, Step: status.Step, Time: s.lastStep})
	}
}
