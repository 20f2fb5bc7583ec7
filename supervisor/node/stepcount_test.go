package node

import (
	"fmt"
	"testing"
	"time"

	"stepwatch/joblog"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/slowdown"
)

func beatOf(rank int, step int64) progressSigns {
	return progressSigns{heartbeats: []heartbeat.Progress{{Rank: rank, Source: heartbeat.Beats, Step: step}}}
}

func outputWith(strength joblog.Strength, steps ...int64) (polls []progressSigns) {
	for _, step := range steps {
		polls = append(polls, progressSigns{output: joblog.ProgressSign{Strength: strength, Step: step}})
	}
	return polls
}

func TestStepNumbersBecomeCounts(t *testing.T) {
	pollTime := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	fileChange := progressSigns{progressFileChanged: true}
	for name, c := range map[string]struct {
		polls []progressSigns
		want  slowdown.Counts
	}{
		"no step": {outputWith(joblog.OtherCounter, 1, 2), slowdown.Counts{}},
		"every tenth step, from a resume": {
			outputWith(joblog.Step, 5000, 5010, 5020), slowdown.Counts{Counter: fromLine.String(), Steps: 20},
		},
		"each number from two ranks": {
			outputWith(joblog.Step, 1, 1, 2, 2, 3, 3), slowdown.Counts{Counter: fromLine.String(), Steps: 2},
		},
		"a bar for each epoch": {
			outputWith(joblog.Bar, 10, 20, 30, 10, 20),
			slowdown.Counts{Counter: fromBar.String(), Steps: 31, Interruptions: 1, FinishedBars: 1},
		},
		"numbers that count nothing": {
			outputWith(joblog.Step, 812, 7, 99, 43, 960, 3, 2, 500),
			slowdown.Counts{Counter: "changes of " + fromLine.String(), Steps: 7},
		},
		"the time in milliseconds": {
			outputWith(joblog.Step, pollTime.UnixMilli(), pollTime.UnixMilli()+300, pollTime.UnixMilli()+600),
			slowdown.Counts{Counter: "changes of " + fromLine.String(), Steps: 2},
		},
		"lines without a number": {
			outputWith(joblog.Step, 0, 0, 0, 0, 0, 0),
			slowdown.Counts{Counter: "changes of " + fromLine.String(), Steps: 5},
		},
		"a file": {
			[]progressSigns{fileChange, {}, fileChange, fileChange},
			slowdown.Counts{Counter: fromFile.String(), Steps: 2},
		},
		"ranks with numbers of their own, beside lines": {
			append([]progressSigns{beatOf(1, 900), beatOf(0, 3), beatOf(1, 901)}, outputWith(joblog.Step, 5, 6)...),
			slowdown.Counts{Counter: fromBeat.String(), Steps: 1},
		},
	} {
		var counter stepCounter
		var got slowdown.Counts
		for _, signs := range c.polls {
			signs.time = pollTime
			got = counter.count(signs, heartbeat.Totals{}, "")
		}
		if got != c.want {
			t.Errorf("%s: the counts are %+v, want %+v", name, got, c.want)
		}
	}
}

func TestAnOptimizerOutranksBeatsThatEvaluationsSendToo(t *testing.T) {
	var counter stepCounter
	totals := heartbeat.Totals{OptimizerSteps: 7, Batches: 30, Interruptions: 2}
	counter.count(beatOf(0, 1), totals, "")
	got := counter.count(beatOf(0, 50), totals, "eval")
	want := slowdown.Counts{Counter: fromOptimizer.String(), Steps: 7, Batches: 30, Interruptions: 3, Phase: "eval"}
	if got != want {
		t.Errorf("the counts are %+v, want %+v", got, want)
	}
}

func TestOnlyNewTrainersWithoutARelaunchAreAnotherProgram(t *testing.T) {
	var counter stepCounter
	var finished []int
	for _, poll := range []struct {
		generation int
		trainers   []int
	}{{0, []int{10}}, {0, []int{10, 11}}, {0, []int{11}}, {1, nil}, {1, []int{20, 21}}, {1, nil}, {1, []int{30}}} {
		signs := progressSigns{generation: poll.generation}
		counts := counter.count(signs, heartbeat.Totals{Trainers: poll.trainers}, "")
		finished = append(finished, counts.FinishedPrograms)
	}
	if got := fmt.Sprint(finished); got != "[0 0 0 0 0 0 1]" {
		t.Errorf("the finished programs are %s", got)
	}
}
