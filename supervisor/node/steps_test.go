package node

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"stepwatch/joblog"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/machine"
)

// beatSigns has one beat for each step number, from the ranks 0, 1 and so on.
func beatSigns(source heartbeat.Counter, steps ...int64) progressSigns {
	var signs progressSigns
	for rank, step := range steps {
		signs.heartbeats = append(signs.heartbeats, heartbeat.Progress{Rank: rank, Source: source, Step: step})
	}
	return signs
}

func outputSigns(strength joblog.Strength, step int64) progressSigns {
	return progressSigns{output: joblog.ProgressSign{Strength: strength, Step: step}}
}

// describeProgress writes each event as its kind, the node's step, and any step of the rank's own.
func describeProgress(events []machine.Progressed) string {
	kinds := map[machine.ProgressKind]string{
		machine.ProgressOutput:   "output",
		machine.ProgressCounter:  "activity",
		machine.ProgressRelaunch: "relaunch",
		machine.ProgressBar:      "bar",
		machine.ProgressStep:     "step",
	}
	var texts []string
	for _, event := range events {
		text := fmt.Sprint(kinds[event.Kind], " ", event.Step)
		if event.RankStep.Set {
			text += fmt.Sprintf(" (rank %d at %d)", event.Rank, event.RankStep.Value)
		}
		texts = append(texts, text)
	}
	return strings.Join(texts, ", ")
}

func TestMergeSteps(t *testing.T) {
	type polls = []progressSigns
	beat5 := beatSigns(heartbeat.Beats, 5)
	fileChanged := progressSigns{progressFileChanged: true}
	barUnderHook := outputSigns(joblog.Bar, 7)
	barUnderHook.watchesOptimizers = true

	for _, test := range []struct {
		name  string
		polls polls
		want  string // the events of the last poll
	}{
		{"silence", polls{{}}, ""},
		{"new text", polls{outputSigns(joblog.Text, 0)}, "output 0"},
		{"a bar", polls{outputSigns(joblog.Bar, 7)}, "bar 7"},
		{"a bar where optimizers are watched", polls{barUnderHook}, "activity 0"},
		{"a line outranks a bar", polls{outputSigns(joblog.Bar, 7), outputSigns(joblog.Step, 2)}, "step 2"},
		{"a line after a beat keeps the number", polls{beat5, outputSigns(joblog.Step, 900)}, "step 5"},
		{"an optimizer after a beat keeps the number", polls{beat5, beatSigns(heartbeat.Optimizer, 9)}, "step 5"},
		{"the highest rank", polls{beatSigns(heartbeat.Beats, 8, 6)}, "step 8 (rank 1 at 6), step 8 (rank 0 at 8)"},
		{"a batch", polls{beat5, beatSigns(heartbeat.Batches, 0)}, "activity 5"},
		{"files count up", polls{fileChanged, fileChanged}, "step 2"},
		{"a checkpoint", polls{{checkpointChanged: true}}, "activity 0"},
		{"new ranks", polls{beat5, {generation: 1}}, "relaunch 5"},
		{"new ranks are reported once", polls{{generation: 1}, {generation: 1}}, ""},
	} {
		var merger stepMerger
		var got string
		for _, signs := range test.polls {
			got = describeProgress(merger.merge(signs))
		}
		if got != test.want {
			t.Errorf("%s: got %q, want %q", test.name, got, test.want)
		}
	}
}

func TestStepNumbersThatBeginAgain(t *testing.T) {
	newRanks := beatSigns(heartbeat.Optimizer, 1)
	newRanks.generation = 1
	for _, test := range []struct {
		name    string
		next    progressSigns
		wrapped bool
	}{
		{"a new epoch", beatSigns(heartbeat.Optimizer, 1), true},
		{"a rank that lags", beatSigns(heartbeat.Optimizer, 98), false},
		{"a higher source", beatSigns(heartbeat.Beats, 1), false},
		{"a lower source", outputSigns(joblog.Step, 1), false},
		{"new ranks", newRanks, false},
	} {
		var merger stepMerger
		merger.merge(beatSigns(heartbeat.Optimizer, 100))
		merger.merge(test.next)
		if merger.wrapped != test.wrapped {
			t.Errorf("%s: wrapped is %v", test.name, merger.wrapped)
		}
	}
}

func TestNewRanksMayBeginAgainInALaterPoll(t *testing.T) {
	var merger stepMerger
	merger.merge(beatSigns(heartbeat.Beats, 100))
	merger.merge(progressSigns{generation: 1})
	merger.merge(beatSigns(heartbeat.Beats, 1, 1))
	merger.merge(beatSigns(heartbeat.Beats, 100))
	if merger.wrapped {
		t.Error("the first step of new ranks counts as a wrap")
	}
	merger.merge(beatSigns(heartbeat.Beats, 1))
	if !merger.wrapped {
		t.Error("a later wrap of the new ranks is missed")
	}
}

func TestTimeOfTheSecondStep(t *testing.T) {
	var merger stepMerger
	for second, step := range []int64{40, 40, 41, 42} {
		signs := beatSigns(heartbeat.Beats, step)
		signs.time = time.Unix(int64(second), 0)
		merger.merge(signs)
	}
	if merger.secondStep.Unix() != 2 {
		t.Errorf("the second step was at %v", merger.secondStep)
	}
}
