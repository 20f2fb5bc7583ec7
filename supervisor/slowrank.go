package supervisor

import (
	"fmt"
	"math/rand/v2"
	"time"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/record"
)

const (
	// paceSamplePeriod is the average time between two samples of a round.
	paceSamplePeriod = 250 * time.Millisecond
	// paceRoundPause follows a round that has found no slow rank.
	paceRoundPause = 5 * time.Minute
)

// randomPause returns a time to wait between two samples. It is random, so that the samples cannot always meet the same
// part of a step.
func randomPause(average time.Duration) time.Duration { return average/2 + rand.N(average+1) }

// watchForSlowRank warns, once in a run, of a rank that is slow in two rounds of samples in a row.
func (r *run) watchForSlowRank() {
	if r.warned.slowRank {
		return
	}
	r.inBackground(func(a *attempt) func() {
		rank, share, found := findSlowRank(a)
		return func() {
			if found {
				r.warned.slowRank = true
				const warning = "rank %d is slower than its peers, which wait for it %.0f%% of the time"
				r.warnAndNotify(record.WarningSlowRank, fmt.Sprintf(warning, rank, 100*share))
			}
		}
	})
}

// findSlowRank takes samples until it has found a slow rank, or the attempt has ended. share is the part of the time
// for which the other ranks wait.
func findSlowRank(a *attempt) (rank int, share float64, found bool) {
	var pace diagnose.Pace
	suspect := launcher.NoRank
	pause := paceSamplePeriod
	for {
		select {
		case <-a.ctx.Done():
			return 0, 0, false
		case <-time.After(randomPause(pause)):
		}
		pause = paceSamplePeriod
		rank, share, roundDone := pace.Sample(a.onNodes.Pace(a.ctx))
		switch {
		case !roundDone:
		case share == 0:
			suspect = launcher.NoRank
			pause = paceRoundPause
		case rank != suspect:
			suspect = rank
		default:
			return rank, share, true
		}
	}
}
