package slowdown

import (
	"slices"
	"time"

	"stepwatch/diagnose"
)

const (
	// maxReadingGap is the longest time between two readings. After a longer gap, stepwatch has been suspended.
	maxReadingGap = 2 * time.Second
	// maxHistories bounds the kinds of step, since a job may give each of its phases a new name.
	maxHistories = 64
	// The last sampledGroups of the slow groups are sampled. A single group could be filled by one unusual event.
	sampledGroups   = 2
	suspicionGroups = slowGroups - sampledGroups
	// After samples have shown an evaluation, the next samples wait for at least minCooldownWindows windows. That wait
	// doubles, up to maxCooldownWindows, for as long as the rate stays low.
	minCooldownWindows = 4
	maxCooldownWindows = 64
	// If at least this share of the samples is in evaluations or saves, no slowdown is reported. Too few samples are
	// left to estimate the rate of the training.
	maxShareOutsideTraining = 1.0 / 3
)

// Slowdown is a slowdown that has been confirmed.
type Slowdown struct {
	Started time.Time
	// Rate and UsualRate are in steps per second.
	Rate, UsualRate float64
	ExtraTime       diagnose.ExtraTime
}

// Change is what an observation has brought. It is zero nearly always, and otherwise has one of its fields set.
type Change struct {
	SlowedDown *Slowdown
	SpedUpAt   time.Time
	// ExplainedByEvaluation means that the rate is low, and that samples have shown evaluations or saves to be the
	// reason.
	ExplainedByEvaluation bool
}

// Detector follows the step rate of one run.
type Detector struct {
	windowLength time.Duration
	histories    map[stepKind]*history
	// hasSeveralPrograms means that the job runs one training after another. A restart may begin with any of those.
	hasSeveralPrograms bool

	// latest is the last reading. lastStep is the reading with which the current interval has begun, or is zero.
	latest, lastStep reading
	recent           recentIntervals
	// samples were taken during the current interval. They are discarded if that interval is left out of the rate.
	// Otherwise an evaluation would be subtracted twice.
	samples []diagnose.ProfileSample
	// windowsOfBar counts the windows since the current progress bar has begun.
	windowsOfBar int

	// At most one of suspected and confirmed is set.
	suspected, confirmed *slowPeriod
	// changedAt is when the last slowdown was confirmed, or has ended. No later change is dated before it.
	changedAt time.Time
	// cooldownLeft counts the slow windows to skip before sampling again, and cooldown is its starting value.
	cooldownLeft, cooldown int
}

// slowPeriod is a series of slow windows that may be a slowdown.
type slowPeriod struct {
	history   *history
	groupSize int
	// before is the sum of the windows that have raised the suspicion, and shortestGroup is the least time that a
	// group of those windows has taken.
	before        window
	shortestGroup time.Duration
	// sampled has the windows since then, from which the profile's samples come.
	sampled []window
	profile diagnose.Profile
}

// NewDetector returns a detector for a run with the given --timeout.
func NewDetector(timeout time.Duration) *Detector {
	return &Detector{windowLength: windowLength(timeout), histories: map[stepKind]*history{}}
}

// NoteAttempt says that an attempt has begun. A slowdown ends with its attempt, but the usual rate belongs to the run.
func (d *Detector) NoteAttempt() {
	d.NoteRelaunch()
	d.latest = reading{}
	d.confirmed = nil
	if d.hasSeveralPrograms {
		clear(d.histories)
	}
}

// NoteRelaunch says that the launcher has replaced its ranks.
func (d *Detector) NoteRelaunch() {
	d.lastStep = reading{}
	d.suspected = nil
	for _, h := range d.histories {
		h.noteLaunch()
	}
}

// Observe takes the job's counts. It must be called several times a second, whether or not they have changed.
func (d *Detector) Observe(now time.Time, counts Counts) Change {
	previous := d.latest
	d.latest = reading{Counts: counts, at: now}
	d.forgetFinishedWork(previous)
	if now.Sub(previous.at) > maxReadingGap {
		d.lastStep = reading{}
		return Change{}
	}
	if counts.Steps == previous.Steps || counts.Counter == "" {
		return Change{}
	}

	latest := interval{from: d.lastStep, to: d.latest}
	samples := d.samples
	d.lastStep = d.latest
	d.samples = nil
	if !latest.isMeasurable() || latest.steps() == 0 {
		return Change{}
	}
	isOnlyTraining := d.recent.isOnlyTraining(latest)
	d.recent.add(latest)
	if !isOnlyTraining {
		return Change{}
	}
	if d.suspected != nil {
		for _, sample := range samples {
			d.suspected.profile.Add(sample)
		}
	}
	h := d.historyOf(latest.stepKind())
	if !h.add(latest, d.windowLength) {
		return Change{}
	}
	d.windowsOfBar++
	return d.judgeWindow(h)
}

// forgetFinishedWork forgets the rates that say nothing about the job's present work.
func (d *Detector) forgetFinishedWork(previous reading) {
	if d.latest.FinishedPrograms > previous.FinishedPrograms {
		d.hasSeveralPrograms = true
		clear(d.histories)
	}
	if d.latest.FinishedBars > previous.FinishedBars {
		// If one bar lasted long enough to set the usual rate, forget that rate. The bar may have counted something
		// other than training steps, such as the preprocessing of a data set.
		if d.windowsOfBar >= heldWindows-largeGroup {
			delete(d.histories, stepKind{counter: previous.Counter, phase: previous.Phase})
		}
		d.windowsOfBar = 0
	}
}

func (d *Detector) historyOf(kind stepKind) *history {
	if d.histories[kind] == nil {
		if len(d.histories) == maxHistories {
			clear(d.histories)
		}
		d.histories[kind] = &history{}
	}
	return d.histories[kind]
}

// judgeWindow is called when a history has got another window.
func (d *Detector) judgeWindow(h *history) Change {
	switch {
	case d.confirmed != nil:
		return d.checkRecovery(h)
	case d.suspected != nil && d.suspected.history == h:
		return d.checkSuspicion()
	}
	h.learn()
	d.suspectIfSlow(h)
	return Change{}
}

// suspectIfSlow starts the sampling once three groups in a row have been slow. Two more confirm the slowdown.
func (d *Detector) suspectIfSlow(h *history) {
	d.suspected = nil
	windows, groupSize := h.slowStretch()
	switch {
	case len(windows) == 0:
		d.cooldown = 0
		d.cooldownLeft = 0
	case d.cooldownLeft > 0:
		d.cooldownLeft--
	default:
		shortest := slices.MinFunc(lastGroups(h.recent, suspicionGroups, groupSize), byDuration)
		d.suspected = &slowPeriod{history: h, groupSize: groupSize, before: sum(windows...)}
		d.suspected.shortestGroup = shortest.duration
	}
}

// checkSuspicion confirms a slowdown if the job has stayed slow while it was sampled, and was training.
func (d *Detector) checkSuspicion() Change {
	period := d.suspected
	h := period.history
	period.sampled = append(period.sampled, h.recent[len(h.recent)-1])
	if len(period.sampled)%period.groupSize != 0 {
		return Change{}
	}
	if !h.isSlow(sum(keepLast(period.sampled, period.groupSize)...)) {
		d.suspected = nil
		return Change{}
	}
	if len(period.sampled) < sampledGroups*period.groupSize || period.needsSamples() {
		return Change{}
	}

	d.suspected = nil
	rate := sum(period.sampled...).rate()
	outside := period.profile.ShareOutsideTraining()
	if outside >= maxShareOutsideTraining || rate/(1-outside) >= slowShare*h.usual.rate() {
		d.cooldown = min(max(2*d.cooldown, minCooldownWindows), maxCooldownWindows)
		d.cooldownLeft = d.cooldown
		return Change{ExplainedByEvaluation: true}
	}
	started := later(period.before.began, d.changedAt)
	d.confirmed = period
	d.changedAt = d.latest.at
	return Change{SlowedDown: &Slowdown{
		Started:   started,
		Rate:      rate,
		UsualRate: h.usual.rate(),
		ExtraTime: period.profile.ExtraTime(period.extraShare()),
	}}
}

// checkRecovery ends the slowdown if the job is fast again, or has gone on to another kind of step.
func (d *Detector) checkRecovery(h *history) Change {
	since, isOver := h.recovery(d.confirmed.groupSize)
	if h != d.confirmed.history {
		since = h.recent[len(h.recent)-1].began
		isOver = true
	}
	if !isOver {
		return Change{}
	}
	d.confirmed.history.recent = nil // The slow windows must not raise the next suspicion.
	d.confirmed = nil
	d.changedAt = later(since, d.changedAt)
	return Change{SpedUpAt: d.changedAt}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// extraShare is the share of the job's time that its steps would not take at their usual rate.
func (p *slowPeriod) extraShare() float64 {
	slow := p.before
	if len(p.sampled) >= p.groupSize {
		slow = sum(p.sampled...)
	}
	return 1 - slow.rate()/p.history.usual.rate()
}

func (p *slowPeriod) needsSamples() bool { return p.profile.NeedsSamples(p.extraShare()) }

// WantsSample reports whether the job's stacks should be sampled now, and gives the average time between two samples.
// Samples are wanted only while a suspected slowdown goes on as before, and not during an evaluation or a hang.
func (d *Detector) WantsSample() (period time.Duration, wanted bool) {
	if d.suspected == nil || d.lastStep.at.IsZero() {
		return 0, false
	}
	current := interval{from: d.lastStep, to: d.latest}
	isPaused := current.duration() > 2*d.suspected.before.longestInterval || !d.recent.isOnlyTraining(current)
	// The least number of samples is spread over the sampled groups, with a little time to spare.
	period = sampledGroups * d.suspected.shortestGroup / (diagnose.MinProfileSamples + 2)
	return period, !isPaused && d.suspected.needsSamples()
}

// AddSample takes a sample that WantsSample has asked for.
func (d *Detector) AddSample(sample diagnose.ProfileSample) { d.samples = append(d.samples, sample) }

// UsualRate returns the rate that the current steps are compared with, or 0 if the run has held no rate yet.
func (d *Detector) UsualRate() float64 {
	if len(d.recent) == 0 {
		return 0
	}
	h := d.histories[d.recent[len(d.recent)-1].stepKind()]
	if h == nil || !h.hasUsualRate() {
		return 0
	}
	return h.usual.rate()
}
