package restart

// maxUnproven bounds the restarts in a row after which the job may or may not have advanced. Without a
// bound, a job that never resumes would be restarted for ever.
const maxUnproven = 10

// progress is what a failed attempt shows about the advance of the job.
type progress struct {
	// comparable means that the attempt's step numbers count from the start of the whole training.
	comparable bool
	newBest    bool
	// repeated means that the attempt has failed in the same way and at the same number as the previous
	// one, and that no checkpoint suggests that the job has advanced between the two.
	repeated bool
	// proven means that the job is known to have advanced. possible means that there is no proof, but the job may
	// have advanced and can be restarted on trust.
	proven, possible bool
}

// judgeProgress compares a failure with those before it.
func (l *Ledger) judgeProgress(f Failure) (p progress) {
	// The hook misses loads in formats that it does not watch, so an origin that it has only inferred proves nothing.
	onlyInferred := f.OriginInferred && f.Origin != nil && *f.Origin == 0
	p.comparable = f.Origin != nil && !onlyInferred
	p.newBest = f.Stepped && (l.Best == nil || f.Best > *l.Best)

	// If the job seems to have started again from step 0, neither a save nor a long run proves progress.
	rewound := l.Rewound(f.Origin)
	saved := (f.SavedNew || f.SavedLate) && !rewound
	ranLong := f.Ran >= longRun && !rewound

	movedOn := saved && (f.SavedNew || !p.comparable && f.Resumed)
	sameNumber := f.Stepped && l.Previous.Last != nil && f.Last == *l.Previous.Last
	p.repeated = sameNumber && f.FailureKey == l.Previous.FailureKey && !movedOn

	p.proven = p.newBest || f.Epochs.Grew() || (saved || ranLong) && !p.repeated
	// The same failure after the same number of steps, with nothing saved, is not given the benefit of the doubt.
	doubtful := f.Stepped && !p.comparable && (saved || !p.repeated)
	p.possible = doubtful && !p.proven && l.Unproven < maxUnproven
	return p
}

// Rewound reports whether an attempt with this origin has thrown away the steps of those before it.
func (m Budget) Rewound(origin *int64) bool {
	return origin != nil && *origin <= 0 && m.Best != nil && *m.Best > 1
}

// before reports whether an attempt with a known origin has failed short of a step.
func (f Failure) before(step int64) bool {
	if f.Stepped {
		return f.Best < step
	}
	return *f.Origin < step
}
