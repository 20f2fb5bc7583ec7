package node

import (
	"slices"
	"time"

	"stepwatch/joblog"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/slowdown"
)

// stepCounter turns the signs of progress into the counts from which a step rate can be measured. A job's step number
// is no such count: it may begin again with each epoch, rise during evaluations, or be any number at all. Like
// stepMerger, a stepCounter has no clock and reads nothing by itself.
type stepCounter struct {
	// source is the highest source that has given a number, and numbers follows that source. Of beats, it follows only
	// those of beatingRank.
	source      StepSource
	numbers     stepNumbers
	beatingRank int
	// hasOptimizer means that the hook has counted a step of an optimizer. That count is then the only one used.
	hasOptimizer bool

	// trainers are the last processes that were seen to make steps, and generation is the generation of their ranks.
	trainers         []int
	generation       int
	finishedPrograms int

	phase string
	// interruptions counts the checkpoints and changes of phase that were seen without the hook.
	interruptions int64
}

// count takes the signs of one poll. phase is the phase that the node's ranks have declared.
func (c *stepCounter) count(signs progressSigns, totals heartbeat.Totals, phase string) slowdown.Counts {
	c.followTrainers(totals.Trainers, signs.generation)
	c.followNumbers(signs)
	if signs.checkpointChanged || phase != c.phase {
		c.interruptions++
	}
	c.phase = phase
	c.hasOptimizer = c.hasOptimizer || totals.OptimizerSteps > 0

	counts := slowdown.Counts{
		Batches:          totals.Batches,
		Interruptions:    totals.Interruptions + c.interruptions,
		Phase:            phase,
		FinishedPrograms: c.finishedPrograms,
	}
	switch {
	case c.hasOptimizer:
		counts.Counter = fromOptimizer.String()
		counts.Steps = totals.OptimizerSteps
	case c.numbers.isNotACounter:
		counts.Counter = "changes of " + c.source.String()
		counts.Steps = c.numbers.changes
	case c.source != noSource:
		counts.Counter = c.source.String()
		counts.Steps = c.numbers.totalIncrease
		counts.Interruptions += c.numbers.falls
	}
	if !c.hasOptimizer && c.source == fromBar {
		counts.FinishedBars = int(c.numbers.falls)
	}
	return counts
}

// followTrainers notices when other processes take over the steps, and no relaunch explains that.
func (c *stepCounter) followTrainers(trainers []int, generation int) {
	if len(trainers) == 0 {
		return
	}
	if !slices.ContainsFunc(trainers, func(pid int) bool { return slices.Contains(c.trainers, pid) }) {
		if len(c.trainers) > 0 && generation == c.generation {
			c.finishedPrograms++
		}
		c.generation = generation
	}
	c.trainers = trainers
}

func (c *stepCounter) followNumbers(signs progressSigns) {
	for _, beat := range signs.heartbeats {
		if beat.Source != heartbeat.Beats {
			continue
		}
		if c.source != fromBeat {
			c.beatingRank = beat.Rank
		}
		if beat.Rank == c.beatingRank {
			c.addNumber(fromBeat, beat.Step, signs.time)
		}
	}
	switch {
	case signs.output.Strength == joblog.Step:
		c.addNumber(fromLine, signs.output.Step, signs.time)
	case signs.output.Strength == joblog.Bar && !signs.watchesOptimizers:
		c.addNumber(fromBar, signs.output.Step, signs.time)
	}
	if signs.progressFileChanged {
		c.addNumber(fromFile, c.numbers.last+1, signs.time)
	}
}

func (c *stepCounter) addNumber(source StepSource, number int64, now time.Time) {
	if source > c.source {
		c.source = source
		c.numbers = stepNumbers{last: number, isNotACounter: isUnixTime(number, now)}
	} else if source == c.source {
		c.numbers.add(number)
	}
}

// isUnixTime reports whether a number is the present time, in any of the usual units.
func isUnixTime(number int64, now time.Time) bool {
	for _, unit := range []time.Duration{time.Second, time.Millisecond, time.Microsecond, time.Nanosecond} {
		if now.Sub(time.Unix(number/int64(time.Second/unit), 0)).Abs() < time.Minute {
			return true
		}
	}
	return false
}

// stepNumbers follows the numbers that one source gives to its steps.
type stepNumbers struct {
	last int64
	// changes counts the new numbers, and falls counts those of them that were no higher than the number before.
	changes, falls int64
	// risen adds up the rises. A fall adds one, since it shows a step too.
	totalIncrease int64
	// isNotACounter means that the numbers are times, or have fallen too often for a count that begins again with each
	// epoch.
	isNotACounter bool
}

func (n *stepNumbers) add(number int64) {
	// Several ranks may print the same number. But a line without any number always has the number 0.
	if number == n.last && number != 0 {
		return
	}
	n.changes++
	if number > n.last {
		n.totalIncrease += number - n.last
	} else {
		n.totalIncrease++
		n.falls++
	}
	n.last = number
	const minFalls = 4
	n.isNotACounter = n.isNotACounter || n.falls >= minFalls && 4*n.falls > n.changes
}
