package evidence

import (
	"cmp"
	"slices"
	"time"
)

const (
	// maxPauses is how many of the quiet periods that a job has survived are kept.
	maxPauses = 5
	// minPauseLooks leaves out the pauses in which the rules had next to nothing to compare.
	minPauseLooks = 3
)

// Pauses chooses the longest quiet periods that the job has survived. They show how close a healthy job has come to
// being taken for a hung one.
type Pauses struct {
	kept []pause
	// lastNumber is the number of the last pause that was kept.
	lastNumber int
}

type pause struct {
	number   int
	duration time.Duration
}

// Offer decides whether a pause is kept. If so, it returns the number for that pause, and the number of the pause
// that must make room, or 0.
func (p *Pauses) Offer(recording *Recording) (number, replaces int, keep bool) {
	if recording.Looks() < minPauseLooks {
		return 0, 0, false
	}
	if len(p.kept) == maxPauses {
		// A new pause must be clearly longer, or a job whose pauses all take as long would write files for ever.
		shortest := p.kept[0]
		if recording.Duration() <= shortest.duration+shortest.duration/4 {
			return 0, 0, false
		}
		replaces = shortest.number
		p.kept = p.kept[1:]
	}
	p.lastNumber++
	p.kept = append(p.kept, pause{p.lastNumber, recording.Duration()})
	slices.SortStableFunc(p.kept, func(a, b pause) int { return cmp.Compare(a.duration, b.duration) })
	return p.lastNumber, replaces, true
}
