package supervisor

import (
	"fmt"
	"math/rand/v2"
	"time"

	"stepwatch/diagnose"
)

const (
	// Samples are this far apart on average. The gaps are random, so that they cannot fall in with the steps.
	pacePeriod = 250 * time.Millisecond
	// paceRest lies between two rounds that found nothing.
	paceRest = 5 * time.Minute
)

// watchPace warns, once in a run, of a rank that is slow in two rounds of samples in a row, during
// both of which the job was stepping.
func (s *supervisor) watchPace() {
	if s.slowRankKnown {
		return
	}
	s.later(func(a *attempt) func() {
		var pace diagnose.Pace
		suspect := -1
		for pause := pacePeriod; ; {
			select {
			case <-a.ctx.Done():
				return func() {}
			case <-time.After(pause/2 + rand.N(pause)):
			}
			rank, share, done := pace.Sample(a.job.Pace(a.ctx))
			switch pause = pacePeriod; {
			case !done:
			case share == 0:
				suspect, pause = -1, paceRest
			case rank != suspect:
				suspect = rank
			default:
				return func() {
					s.slowRankKnown = true
					s.warn(fmt.Sprintf("warning: rank %d is slower than its peers, which wait for it %.0f%% of the time", rank, 100*share))
				}
			}
		}
	})
}
