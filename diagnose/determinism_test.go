package diagnose

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"stepwatch/probes/stacks"
)

const randomSeeds = 150

func roundTrip[T any](t *testing.T, value T) T {
	t.Helper()
	var decoded T
	if err := json.Unmarshal([]byte(toJSON(t, value)), &decoded); err != nil {
		t.Fatal(err)
	}
	return decoded
}

func toJSON(t *testing.T, value any) string {
	t.Helper()
	data, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// restoreUnkeyedFields copies the fields that the rules read and that have no JSON key, as stored evidence must. It
// replaces the values of registers and variables by others that keep only their equality, and makes nil lists empty.
func restoreUnkeyedFields(decoded, original []stacks.Process) {
	renumber := func(value uint64) uint64 { return ^value * 3 }
	for i, p := range original {
		decoded[i].Usage = p.Usage
		decoded[i].ReaderError = p.ReaderError
		for j, from := range p.Threads {
			to := &decoded[i].Threads[j]
			to.Runnable = from.Runnable
			to.Samples = [][]uint64{}
			for _, sample := range from.Samples {
				registers := slices.Clone(sample)
				for k, value := range registers {
					registers[k] = renumber(value)
				}
				to.Samples = append(to.Samples, registers)
			}
			to.Frames = append([]stacks.Frame{}, to.Frames...)
			for k, frame := range from.Frames {
				to.Frames[k].Locals = renumber(frame.Locals)
			}
		}
	}
}

// dump writes all of a diagnosis, including the fields that have no JSON key.
func dump(t *testing.T, d Diagnosis) string {
	t.Helper()
	return fmt.Sprintln(describe(d), d.FailedAt, toJSON(t, d), toJSON(t, d.Assess()))
}

func TestALookIsJudgedTheSameAfterStorage(t *testing.T) {
	rules := NewRules()
	judge := func(look Look) string {
		j := rules.JudgeLook(look)
		return fmt.Sprintln(dump(t, j.Diagnosis), j.Work, j.ReaderError, j.Phases, len(j.Processes))
	}
	for seed := range randomSeeds {
		look := newGenerator(seed).look()
		before := toJSON(t, look)
		stored := roundTrip(t, look)
		for i, node := range look.Nodes {
			restoreUnkeyedFields(stored.Nodes[i].Sample.Processes, node.Sample.Processes)
		}
		want := judge(look)
		for _, got := range []string{judge(look), judge(stored)} {
			if got != want {
				t.Fatalf("seed %d:\n got %s\nwant %s", seed, got, want)
			}
		}
		if toJSON(t, look) != before {
			t.Fatalf("seed %d: JudgeLook has changed its argument", seed)
		}
	}
}

func TestAnEndingIsJudgedTheSameAfterStorage(t *testing.T) {
	rules := NewRules()
	judge := func(ending Ending) string {
		j := rules.JudgeEnding(ending)
		return fmt.Sprintln(dump(t, j.Diagnosis), j.EndedFromOutside)
	}
	for seed := range randomSeeds {
		ending := newGenerator(seed).ending()
		want := judge(ending)
		for _, got := range []string{judge(ending), judge(roundTrip(t, ending))} {
			if got != want {
				t.Fatalf("seed %d:\n got %s\nwant %s", seed, got, want)
			}
		}
	}
}

func TestWorkIsTrackedTheSameAfterStorage(t *testing.T) {
	rules := NewRules()
	for seed := range randomSeeds {
		g := newGenerator(seed)
		live := rules.NewWorkTracker()
		replayed := rules.NewWorkTracker()
		for n := range 5 {
			sample := g.sample(0, 1, 1)
			sample.Time = g.start.Add(time.Duration(n) * time.Second)
			stored := roundTrip(t, sample)
			restoreUnkeyedFields(stored.Processes, sample.Processes)
			if got, want := toJSON(t, replayed.Observe(stored)), toJSON(t, live.Observe(sample)); got != want {
				t.Fatalf("seed %d, sample %d:\n got %s\nwant %s", seed, n, got, want)
			}
		}
	}
}

func TestSharingAStackChangesNothing(t *testing.T) {
	separate := job(allreduce, allreduce, barrier)
	shared := job(allreduce, allreduce, barrier)
	shared.Processes[1].Threads[0].Frames = shared.Processes[0].Threads[0].Frames
	if got, want := dump(t, NewRules().Stall(shared)), dump(t, NewRules().Stall(separate)); got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
}
