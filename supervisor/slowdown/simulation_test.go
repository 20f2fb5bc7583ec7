package slowdown

import (
	"math"
	"math/rand/v2"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
)

// This file simulates a job, and the loop that reads its counts ten times a second and samples its stacks.

const tick = 100 * time.Millisecond

var (
	rules         = diagnose.NewRules()
	simulatedDawn = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
)

// job is a simulated training of one rank. Its methods let simulated time pass.
type job struct {
	detector *Detector
	random   *rand.Rand
	counts   Counts
	// hasHook means that batches and saves are counted.
	hasHook bool

	now, nextTick, nextSample time.Duration
	samples                   int
	found                     []foundSlowdown
}

// foundSlowdown has the times of a slowdown since the start of the run. ended is 0 if the slowdown has not ended.
type foundSlowdown struct {
	Slowdown
	started, reported, ended time.Duration
}

func newJob(seed uint64) *job {
	j := &job{detector: NewDetector(5 * time.Minute), random: rand.New(rand.NewPCG(seed, 0)), hasHook: true}
	j.restart()
	return j
}

func (j *job) restart() {
	j.counts = Counts{}
	j.detector.NoteAttempt()
	j.spend(20*time.Second, "import_torch")
}

// spend lets the job spend some time in a function.
func (j *job) spend(duration time.Duration, function string) {
	j.now += duration
	for ; j.nextTick < j.now; j.nextTick += tick {
		change := j.detector.Observe(simulatedDawn.Add(j.nextTick), j.counts)
		if found := change.SlowedDown; found != nil {
			started := found.Started.Sub(simulatedDawn)
			j.found = append(j.found, foundSlowdown{Slowdown: *found, started: started, reported: j.nextTick})
		}
		if !change.SpedUpAt.IsZero() {
			j.found[len(j.found)-1].ended = change.SpedUpAt.Sub(simulatedDawn)
		}
		if j.nextTick < j.nextSample {
			continue
		}
		if period, wanted := j.detector.WantsSample(); wanted {
			j.samples++
			j.detector.AddSample(sampleIn(function))
			j.nextSample = j.nextTick + j.between(period/2, period*3/2)
		}
	}
}

func sampleIn(function string) diagnose.ProfileSample {
	main := stacks.Thread{Frames: []stacks.Frame{{Function: function, File: "/home/ada/train.py", Line: 7}}}
	sample := diagnose.Sample{Processes: []stacks.Process{{PID: 100, Threads: []stacks.Thread{main}}}}
	return rules.ProfileSample(diagnose.Look{Nodes: []diagnose.NodeLook{{Answered: true, Sample: sample}}})
}

// suspend stops the job together with stepwatch.
func (j *job) suspend(duration time.Duration) {
	j.now += duration
	j.nextTick += duration
}

func (j *job) loadBatch() {
	if j.hasHook {
		j.counts.Batches++
	}
}

func (j *job) countSteps(steps int64) {
	j.counts.Counter = "steps"
	j.counts.Steps += steps
}

// step makes a step that waits for its batch, and then computes.
func (j *job) step(wait, compute time.Duration) {
	j.spend(wait, "read_batch")
	j.loadBatch()
	j.spend(compute, "forward")
	j.countSteps(1)
}

// repeat calls a function until some time has passed, and tells it how many calls have come before.
func (j *job) repeat(duration time.Duration, body func(i int)) {
	end := j.now + duration
	for i := 0; j.now < end; i++ {
		body(i)
	}
}

// train makes steps whose length varies by a tenth.
func (j *job) train(duration, stepTime time.Duration) { j.trainWaiting(duration, 0, stepTime) }

func (j *job) trainWaiting(duration, wait, stepTime time.Duration) {
	j.repeat(duration, func(int) { j.step(wait, j.between(stepTime*9/10, stepTime*11/10)) })
}

// evaluate loads two batches a second, and makes no step.
func (j *job) evaluate(duration time.Duration, function string) {
	j.repeat(duration, func(int) {
		j.loadBatch()
		j.spend(time.Second/2, function)
	})
}

func (j *job) save(duration time.Duration, function string) {
	j.interrupt()
	j.spend(duration, function)
	j.interrupt()
}

func (j *job) interrupt() {
	if j.hasHook {
		j.counts.Interruptions++
	}
}

func (j *job) inPhase(name string, body func()) {
	j.counts.Phase = name
	j.counts.Interruptions++
	body()
	j.counts.Phase = ""
	j.counts.Interruptions++
}

func (j *job) between(low, high time.Duration) time.Duration {
	return low + time.Duration(j.random.Int64N(int64(high-low)+1))
}

// anyScale returns a time between two bounds, with each order of magnitude as likely as any other.
func (j *job) anyScale(low, high time.Duration) time.Duration {
	return scaled(low, math.Pow(float64(high)/float64(low), j.random.Float64()))
}

// logNormal returns a time with the given median. spread is the standard deviation of its logarithm.
func (j *job) logNormal(median time.Duration, spread float64) time.Duration {
	return scaled(median, math.Exp(spread*j.random.NormFloat64()))
}

func scaled(duration time.Duration, factor float64) time.Duration {
	return time.Duration(float64(duration) * factor)
}
