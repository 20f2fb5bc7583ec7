package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

const (
	// MinProfileSamples is the least number of samples that a Profile needs.
	MinProfileSamples = 16
	// maxProfileSamples ends the sampling even if no line stands out.
	maxProfileSamples = 48
)

// Profile finds where the extra time of a job that has slowed down goes. The zero value is ready for use.
//
// There are no samples from before the slowdown, since those would cost every healthy job. But the rates tell which
// share of the time is extra. If a step takes three times as long as before, all that the job did before fits into a
// third of the samples. A line that has more than that third has therefore got slower.
type Profile struct {
	samples int
	// outsideTraining counts the samples in evaluations and saves. The fields below know nothing of those samples.
	outsideTraining int
	// waitsForUnseenRank is that of any sample.
	waitsForUnseenRank bool
	// ranks is the most ranks that a sample has had.
	ranks int
	// samplesWithLateRank counts the samples in which most ranks waited for some others, and timesAwaited counts those
	// by rank.
	samplesWithLateRank int
	timesAwaited        map[int]int
	nodeOfRank          map[int]string
	places              map[place]*placeTotal
}

// placeTotal adds up the sightings at one place.
type placeTotal struct {
	place place
	// weight adds up the weights. samples counts the samples with any sighting, and samplesOfRank does so by rank.
	weight        float64
	samples       int
	samplesOfRank map[int]int
	detailWeights map[string]float64
}

// ExtraTime says where the extra time of a slowdown goes.
type ExtraTime struct {
	// Ranks are the ranks for which the others wait, in ascending order. It is empty if no rank stands out.
	Ranks []int
	// Node is the node of all those ranks. It is empty if they have several, or if the job has only one node.
	Node string
	// Summary names the ranks and the line, or says why it cannot.
	Summary string
}

// Add takes a sample.
func (p *Profile) Add(sample ProfileSample) {
	if p.samples == 0 {
		*p = Profile{timesAwaited: map[int]int{}, nodeOfRank: map[int]string{}, places: map[place]*placeTotal{}}
	}
	p.samples++
	if sample.outsideTraining {
		p.outsideTraining++
		return
	}
	p.waitsForUnseenRank = p.waitsForUnseenRank || sample.waitsForUnseenRank
	p.ranks = max(p.ranks, sample.ranks)
	if len(sample.awaited) > 0 {
		p.samplesWithLateRank++
	}
	for number, node := range sample.awaited {
		p.timesAwaited[number]++
		p.nodeOfRank[number] = node
	}
	readable := filter(sample.sightings, func(s sighting) bool { return s.place.location != "" })
	for _, sightings := range groupBy(readable, func(s sighting) place { return s.place }) {
		p.totalOf(sightings[0].place).add(sightings)
	}
}

func (p *Profile) totalOf(at place) *placeTotal {
	if p.places[at] == nil {
		p.places[at] = &placeTotal{place: at, samplesOfRank: map[int]int{}, detailWeights: map[string]float64{}}
	}
	return p.places[at]
}

// add takes the sightings of one sample.
func (t *placeTotal) add(sightings []sighting) {
	t.samples++
	ranks := map[int]bool{}
	for _, s := range sightings {
		t.weight += s.weight
		t.detailWeights[s.detail] += s.weight
		ranks[s.rank] = true
	}
	for number := range ranks {
		t.samplesOfRank[number]++
	}
}

// ShareOutsideTraining returns the share of the samples in which the job was evaluating or saving.
func (p *Profile) ShareOutsideTraining() float64 {
	return float64(p.outsideTraining) / float64(max(p.samples, 1))
}

func (p *Profile) trainingSamples() float64 { return float64(p.samples - p.outsideTraining) }

// NeedsSamples reports whether more samples could improve the result. extraShare is the share of the job's time that
// its steps would not take at their usual rate.
func (p *Profile) NeedsSamples(extraShare float64) bool {
	switch {
	case p.samples < MinProfileSamples:
		return true
	case p.samples >= maxProfileSamples, 2*p.outsideTraining >= p.samples:
		return false
	}
	// It takes more samples to be sure that evaluations are not to blame.
	if p.outsideTraining > 0 {
		return true
	}
	places := p.placesByWeight()
	if len(places) == 0 {
		return false
	}
	hasClearLead := len(places) == 1 || places[0].weight >= 2*places[1].weight
	return !hasClearLead || !p.standsOut(places[0], extraShare)
}

// placesByWeight returns the places, the most frequent first.
func (p *Profile) placesByWeight() []*placeTotal {
	return slices.SortedFunc(maps.Values(p.places), func(a, b *placeTotal) int {
		return cmp.Or(
			cmp.Compare(b.weight, a.weight),
			cmp.Compare(a.place.location, b.place.location),
			cmp.Compare(a.place.role, b.place.role),
		)
	})
}

// standsOut reports whether a place has too many samples to be explained by the job's usual work and by chance, and
// enough for half of the extra time.
func (p *Profile) standsOut(total *placeTotal, extraShare float64) bool {
	samples := p.trainingSamples()
	usualWork := samples * (1 - extraShare)
	standardDeviation := math.Sqrt(usualWork * extraShare)
	return total.weight > usualWork+2*standardDeviation && total.weight >= samples*extraShare/2
}

// ExtraTime says where the extra time goes. extraShare is as in NeedsSamples.
func (p *Profile) ExtraTime(extraShare float64) ExtraTime {
	extra := ExtraTime{Ranks: p.awaitedRanks(extraShare)}
	var clauses []string
	if len(extra.Ranks) > 0 {
		extra.Node = p.commonNode(extra.Ranks)
		awaited := "the other ranks wait for " + FormatRanks(extra.Ranks)
		if extra.Node != "" {
			awaited += " on " + extra.Node
		}
		clauses = append(clauses, awaited)
	}

	places := p.placesByWeight()
	switch {
	case len(places) == 0 && p.waitsForUnseenRank:
		clauses = append(clauses, "all ranks that stepwatch can see are waiting, so the slow one may be another")
	case len(places) == 0:
		clauses = append(clauses, "the stacks that would show where the extra time goes cannot be read")
	case p.standsOut(places[0], extraShare):
		clauses = append(clauses, "the extra time goes to "+p.describe(places[0], extra.Ranks))
		if advice := places[0].place.role.advice(); advice != "" {
			clauses = append(clauses, advice)
		}
	default:
		var frequent []string
		for _, total := range firstN(places, 2) {
			frequent = append(frequent, p.describe(total, extra.Ranks))
		}
		clauses = append(clauses, "no single line stands out", "most time goes to "+strings.Join(frequent, ", and to "))
	}
	extra.Summary = strings.Join(clauses, "; ")
	return extra
}

// awaitedRanks returns the ranks that were late in at least four fifths of the samples with a late rank. It returns nil
// if those samples explain less than half of the extra time.
func (p *Profile) awaitedRanks(extraShare float64) []int {
	if float64(p.samplesWithLateRank) < p.trainingSamples()*extraShare/2 {
		return nil
	}
	return ranksInNearlyAll(p.timesAwaited, p.samplesWithLateRank)
}

// ranksInNearlyAll returns, in ascending order, the ranks whose count is at least four fifths of a total.
func ranksInNearlyAll(counts map[int]int, total int) []int {
	return filter(slices.Sorted(maps.Keys(counts)), func(number int) bool { return 5*counts[number] >= 4*total })
}

func (p *Profile) commonNode(ranks []int) string {
	node := p.nodeOfRank[ranks[0]]
	if every(ranks, func(number int) bool { return p.nodeOfRank[number] == node }) {
		return node
	}
	return ""
}

// describe gives a place with its share of the samples. It names the place's ranks, unless awaited has done that.
func (p *Profile) describe(total *placeTotal, awaited []int) string {
	text := total.place.location
	for _, detail := range slices.Sorted(maps.Keys(total.detailWeights)) {
		if 2*total.detailWeights[detail] > total.weight {
			text = FormatLocation(text, detail)
		}
	}
	switch total.place.role {
	case roleLoaderWorker:
		text += " in a DataLoader worker"
	case roleHelper:
		text += " in a thread or child process that the training waits for"
	default:
	}
	if p.ranks > 1 && len(awaited) == 0 {
		text += " on " + p.describeRanksAt(total)
	}
	samples := p.trainingSamples()
	return fmt.Sprintf("%s (%.0f%% of %.0f stack samples)", text, 100*total.weight/samples, samples)
}

// describeRanksAt says "all ranks" if each rank was seen at a place, and two thirds of them at a time on average.
func (p *Profile) describeRanksAt(total *placeTotal) string {
	steady := ranksInNearlyAll(total.samplesOfRank, total.samples)
	sightings := 0
	for _, samples := range total.samplesOfRank {
		sightings += samples
	}
	switch {
	case 3*sightings >= 2*total.samples*p.ranks && len(total.samplesOfRank) >= p.ranks:
		return "all ranks"
	case len(steady) > 0:
		return FormatRanks(steady)
	}
	return "changing ranks"
}

// advice explains a line that only waits for the real cause. It is empty for other lines.
func (role placeRole) advice() string {
	switch role {
	case roleGPU:
		return "that line waits for the GPU, so the slow work may have been queued earlier"
	case roleCommunication:
		return "no rank is seen to be late, so the network or a GPU may be slow"
	default:
		return ""
	}
}
