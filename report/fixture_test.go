package report

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// textWithMarkup is output of a job that would be taken for HTML, or would clear a terminal, if it were not escaped.
const textWithMarkup = `</pre></title><img src=x onerror="document.title='changed'"><script>1</script>` + "\x1b[2J"

// atMinute returns the time at some minutes after the start of a test's run.
func atMinute(minute int) time.Time { return time.Date(2026, 1, 1, 22, minute, 0, 0, time.Local) }

// attemptAt returns an attempt with about 100 steps a minute. All times are minutes after the start of the run.
func attemptAt(number, started, firstStep, lastStep, ended int) record.Attempt {
	attempt := record.Attempt{
		Number:     number,
		Started:    atMinute(started),
		FirstStep:  atMinute(firstStep),
		LastStepAt: atMinute(lastStep),
		Ended:      atMinute(ended),
	}
	for minute := firstStep; minute <= lastStep; minute++ {
		step := int64(100*minute + minute%7*9)
		attempt.Steps = append(attempt.Steps, record.StepAt{Time: atMinute(minute), Step: step})
	}
	return attempt
}

// stackBelowTrain returns a stack in which a training loop has called some functions, innermost first. A name with
// "::" stands for a native function.
func stackBelowTrain(functions ...string) []stacks.Frame {
	functions = append(functions, "train", "main", "<module>")
	var frames []stacks.Frame
	for i, function := range functions {
		frames = append(frames, stacks.Frame{
			Function: function,
			File:     "/home/u/train.py",
			Line:     10 * (len(functions) - i),
			Native:   strings.Contains(function, "::"),
		})
	}
	return frames
}

// hangOfRankOne returns an incident in which rank 1 is stuck, and all other ranks wait for rank 1.
func hangOfRankOne(ranks int) record.Incident {
	stuck := diagnose.Group{
		Ranks:    []int{1},
		PIDs:     []int{4411},
		Hosts:    []string{"gpu000"},
		Location: "load_shard (train.py:40)",
		Frames:   stackBelowTrain(textWithMarkup, "load_shard"),
	}
	waiting := diagnose.Group{
		Waits:    "all_reduce",
		Location: "train (train.py:30)",
		Frames:   stackBelowTrain("c10d::Work::wait", "all_reduce"),
	}
	incident := record.Incident{
		Attempt:      1,
		Time:         atMinute(55),
		Host:         "gpu000",
		Trigger:      "idle",
		QuietSeconds: 300,
		Step:         new(int64(5009)),
		Action:       record.ActionRestart,
		Reason:       "restart 1 of 3",
		Output:       []string{"step 5009: loss 2.31", textWithMarkup, strings.Repeat("x", 500)},
		Phases:       map[int]string{1: textWithMarkup},
	}
	for rank := range ranks {
		if rank != 1 {
			waiting.Ranks = append(waiting.Ranks, rank)
		}
		device := gpu.GPU{Host: fmt.Sprintf("gpu%03d", rank/8), Index: rank % 8, Name: "H100", Verdict: probes.Healthy}
		incident.GPUs = append(incident.GPUs, device)
	}
	incident.GPUs[1].Verdict = probes.Unknown
	incident.GPUs[1].Findings = []probes.Finding{{Verdict: probes.Unknown, Message: "the GPU is too hot"}}
	incident.Diagnosis = diagnose.Diagnosis{
		Cause:    diagnose.RankStuck,
		Culprits: []int{1},
		Summary:  "rank 1 never joined all_reduce #73001",
		Groups:   []diagnose.Group{stuck, waiting},
	}
	return incident
}

// runWithOneHang returns a run of 100 minutes. The run starts for 2 minutes, trains for 48, hangs for 5, restarts
// for 5, and trains again.
func runWithOneHang(ranks int) *record.Run {
	return &record.Run{
		Command:   []string{"torchrun", "train.py", textWithMarkup},
		Host:      "gpu000",
		Started:   atMinute(0),
		Ended:     atMinute(100),
		State:     record.Finished,
		ExitCode:  new(0),
		Attempts:  []record.Attempt{attemptAt(1, 0, 2, 50, 55), attemptAt(2, 56, 60, 100, 100)},
		Incidents: []record.Incident{hangOfRankOne(ranks)},
	}
}

// wantParts checks that a text contains some parts, in the given order.
func wantParts(t *testing.T, text string, parts ...string) {
	t.Helper()
	rest := text
	for _, part := range parts {
		_, after, found := strings.Cut(rest, part)
		if !found {
			t.Fatalf("%q is missing or out of order in:\n%s", part, text)
		}
		rest = after
	}
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}
