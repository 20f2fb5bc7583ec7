package supervisor

import (
	"time"

	"stepwatch/supervisor/machine"
)

// progressTracker keeps an attempt's steps and step rates, for the status and the run's log. The machine keeps its
// own account of the progress.
type progressTracker struct {
	// step is the job's last step, or nil if the job has made none.
	step                    *int64
	firstStepAt, lastStepAt time.Time
	// hasRelaunched means that the launcher has replaced ranks which had made steps.
	hasRelaunched bool
	// firstStepSinceLaunchAt equals firstStepAt until a relaunch. It is then zero until the new ranks have made a step.
	firstStepSinceLaunchAt time.Time
	// ranksGiveNumbers means that step comes from the hook or from beats.
	ranksGiveNumbers bool
	// job follows the job as a whole, and ranks has a meter for each rank that has made progress.
	job   rateMeter
	ranks map[int]*rateMeter
	// loggedAt is when the run's log was last given the step.
	loggedAt time.Time
}

func (t *progressTracker) stepped() bool { return t.step != nil }

func (t *progressTracker) steppedSinceLaunch() bool { return !t.firstStepSinceLaunchAt.IsZero() }

func (t *progressTracker) noteRelaunch() {
	t.hasRelaunched = true
	t.firstStepSinceLaunchAt = time.Time{}
}

func (t *progressTracker) add(progress machine.Progressed, now time.Time) {
	t.job.progressAt = now
	if progress.Kind >= machine.ProgressBar {
		if !t.stepped() {
			t.firstStepAt = now
		}
		// After a relaunch, a step from a weaker source, such as a printed line, carries the old ranks' number.
		hasOldNumber := t.ranksGiveNumbers && !progress.RankStep.Set
		if !t.steppedSinceLaunch() && !hasOldNumber {
			t.firstStepSinceLaunchAt = now
		}
		t.ranksGiveNumbers = t.ranksGiveNumbers || progress.RankStep.Set
		t.step = &progress.Step
		t.lastStepAt = now
		t.job.addStep(progress.Step, now)
	}

	rank := t.ranks[progress.Rank]
	if rank == nil {
		rank = &rateMeter{}
		t.ranks[progress.Rank] = rank
	}
	rank.progressAt = now
	if progress.RankStep.Set {
		rank.addStep(progress.RankStep.Value, now)
	}
}

// rateWindow is the least time over which a step rate is averaged, once the counter is that old.
const rateWindow = 5 * time.Second

// rateMeter follows one step counter.
type rateMeter struct {
	hasStep bool
	step    int64
	// progressAt is the time of the last progress, which need not have been a step.
	progressAt time.Time
	// The rate is measured from the older reading. After each rateWindow, the newer reading takes its place.
	older, newer stepReading
}

type stepReading struct {
	step int64
	at   time.Time
}

func (m *rateMeter) addStep(step int64, now time.Time) {
	reading := stepReading{step, now}
	counterRestarted := !m.hasStep || step < m.step
	if counterRestarted {
		m.older = reading
		m.newer = reading
	} else if now.Sub(m.newer.at) > rateWindow {
		m.older = m.newer
		m.newer = reading
	}
	m.hasStep = true
	m.step = step
}

// read returns the step, or nil, and the steps per second. The rate falls once the next step is overdue.
func (m *rateMeter) read(now time.Time) (step *int64, rate float64) {
	if !m.hasStep {
		return nil, 0
	}
	steps := float64(m.step - m.older.step)
	seconds := m.progressAt.Sub(m.older.at).Seconds()
	if steps > 0 && seconds > 0 {
		secondsPerStep := seconds / steps
		rate = steps / max(seconds, now.Sub(m.older.at).Seconds()-secondsPerStep)
	}
	return new(m.step), rate
}
