package diagnose

import (
	"maps"
	"slices"
)

// PaceSamples is the number of samples that Pace needs for one result.
const PaceSamples = 60

// Pace finds a straggler, which is a rank that is steadily slower than the others. The zero value is ready for use.
//
// Steps cannot show a straggler, because collectives keep all ranks at the speed of the slowest. But if, at a random
// moment, one rank alone has not yet issued a collective, the other ranks are waiting for that rank. The share of such
// moments is the share of the time that the rank spends outside collectives, beyond what the others spend there.
type Pace struct {
	samples int
	// levelSamples counts the samples in which all ranks had issued the same number of collectives.
	levelSamples int
	// aloneBehind counts, by rank, the samples in which that rank alone had issued the fewest collectives.
	aloneBehind map[int]int
	// advances counts the samples in which the lowest count differed from previousLowest.
	advances       int
	previousLowest int64
}

// Sample takes the state of each rank at one moment, by rank. After every PaceSamples calls, done is true. share is
// then the share of the time for which the other ranks wait for the straggler, or 0 if there is no straggler.
func (p *Pace) Sample(states map[int]PythonState) (straggler int, share float64, done bool) {
	p.count(states)
	p.samples++
	if p.samples < PaceSamples {
		return 0, 0, false
	}
	straggler, share = p.findStraggler()
	*p = Pace{}
	return straggler, share, true
}

func (p *Pace) count(states map[int]PythonState) {
	issued := map[int]int64{}
	for number, state := range states {
		if count, known := state.Joined[defaultGroup]; known {
			issued[number] = count
		}
	}
	if len(issued) < 2 {
		return
	}
	lowest := slices.Min(slices.Collect(maps.Values(issued)))
	if lowest != p.previousLowest {
		p.advances++
		p.previousLowest = lowest
	}
	var behind []int
	for number, count := range issued {
		if count == lowest {
			behind = append(behind, number)
		}
	}
	switch len(behind) {
	case len(issued):
		p.levelSamples++
	case 1:
		if p.aloneBehind == nil {
			p.aloneBehind = map[int]int{}
		}
		p.aloneBehind[behind[0]]++
	}
}

func (p *Pace) findStraggler() (straggler int, share float64) {
	// Counts that are never level measure different things, as the sends and receives of a pipeline do. Counts that
	// hardly move belong to a pause, such as an evaluation on rank 0.
	const minAdvances = 5
	if p.levelSamples == 0 || p.advances < minAdvances {
		return 0, 0
	}
	total := 0
	for _, samples := range p.aloneBehind {
		total += samples
	}
	// A straggler is behind in a third of all samples, and in four fifths of those in which any one rank is behind. At
	// most one rank can meet that, so the order of the map does not matter.
	for number, samples := range p.aloneBehind {
		if 3*samples >= PaceSamples && 5*samples >= 4*total {
			return number, float64(samples) / PaceSamples
		}
	}
	return 0, 0
}
