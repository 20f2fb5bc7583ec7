package diagnose

import (
	"maps"
	"slices"
)

// PaceSamples is how many samples Pace needs for a judgement.
const PaceSamples = 60

// Pace finds a rank that is steadily slower than its peers. Steps cannot show that, since collectives
// keep all ranks at the pace of the slowest. But at a random moment at which one rank alone has not yet
// issued a collective, the others are waiting for it; so the share of such moments is the share of the
// time that it spends outside collectives in excess of theirs.
type Pace struct {
	samples, level int
	last           map[int]int
	// changes counts the samples at which the ranks had moved on from previous.
	changes  int
	previous int64
}

// Sample takes each rank's insight from one moment. After every PaceSamples it is done, and returns
// the slow rank with the share of the time that the others wait for it, or a share of 0.
func (p *Pace) Sample(insights map[int]PythonState) (rank int, share float64, done bool) {
	if p.last == nil {
		p.last = map[int]int{}
	}
	counts := map[int]int64{}
	for number, insight := range insights {
		if count, known := insight.Joined[defaultGroup]; known {
			counts[number] = count
		}
	}
	if len(counts) >= 2 {
		lowest := slices.Min(slices.Collect(maps.Values(counts)))
		all := len(counts)
		if lowest != p.previous {
			p.changes, p.previous = p.changes+1, lowest
		}
		maps.DeleteFunc(counts, func(_ int, count int64) bool { return count > lowest })
		for number := range counts {
			if len(counts) == 1 {
				p.last[number]++
			}
		}
		if len(counts) == all {
			p.level++
		}
	}
	if p.samples++; p.samples < PaceSamples {
		return 0, 0, false
	}

	most, total := 0, 0
	for number, times := range p.last {
		if total += times; times > most {
			rank, most = number, times
		}
	}
	// Counts that are never level measure different things, as sends and receives in a pipeline do.
	// Counts that hardly move belong to a pause, such as rank 0's evaluation.
	if p.level > 0 && p.changes >= 5 && 3*most >= PaceSamples && 5*most >= 4*total {
		share = float64(most) / PaceSamples
	}
	*p = Pace{}
	return rank, share, true
}
