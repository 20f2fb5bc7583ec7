package report

import (
	"fmt"
	"io"
	"math"
	"slices"
	"testing"
	"time"

	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// storeRuns fills a state folder with 500 runs of a day each, on four nodes. Every fourth run has three incidents.
func storeRuns(b *testing.B) {
	b.Setenv("XDG_STATE_HOME", b.TempDir())
	incident := incidentOfRealSize()
	for number := range 500 {
		job := fmt.Sprint(48000 + number)
		b.Setenv("SLURM_JOB_ID", job)
		w := record.Create("", true, func(err error) { b.Error(err) })
		started := time.Now().Add(time.Duration(number-524) * time.Hour)
		w.Append(record.Event{
			Kind: record.RunStarted, Time: started, Format: record.Format, Host: "gpu000",
			Command: []string{"srun", "torchrun", "--nnodes", "4", "train.py", "--config", "configs/llama-7b.yaml"},
			Slurm:   &record.SlurmJob{ID: job, RawID: job, Name: "llama-7b", NodeList: "gpu[000-003]"},
		})
		w.Append(record.Event{Kind: record.NodesJoined, Time: started, Nodes: []string{"gpu001", "gpu002", "gpu003"}})
		if number%4 == 0 {
			storeAttempts(w, started, 4, incident)
		} else {
			storeAttempts(w, started, 1, incident)
		}
		w.Close(time.Minute)
	}
}

// storeAttempts divides a day among some attempts, and logs their steps as often as a supervisor does.
func storeAttempts(w *record.Writer, started time.Time, attempts int, incident record.Incident) {
	var age time.Duration
	for attempt := 1; attempt <= attempts; attempt++ {
		log := func(kind record.Kind) {
			step := int64(age.Seconds())
			w.Append(record.Event{Kind: kind, Time: started.Add(age), Attempt: attempt, Step: &step})
		}
		log(record.AttemptStarted)
		for age < 24*time.Hour*time.Duration(attempt)/time.Duration(attempts) {
			age += max(2*time.Second, age/100)
			log(record.Progressed)
		}
		log(record.AttemptEnded)
		if attempt < attempts {
			incident.Attempt = attempt
			incident.Time = started.Add(age)
			w.SaveIncident(incident, "", func() ([]byte, error) { return nil, nil })
		}
	}
	w.Append(record.Event{Kind: record.RunEnded, Time: started.Add(age), ExitCode: new(0)})
}

// incidentOfRealSize has 32 ranks with their GPUs, 100 lines of output, and 200 frames for each rank.
func incidentOfRealSize() record.Incident {
	incident := hangOfRankOne(32)
	incident.Output = slices.Repeat([]string{"step 5009 | loss 2.3104 | lr 3.0e-04 | 31250 tokens/s | mfu 41.2%"}, 100)
	frames := stackBelowTrain(slices.Repeat([]string{"torch::autograd::Engine::thread_main"}, 37)...)
	for i := range incident.Groups {
		incident.Groups[i].Frames = frames
	}
	for rank := range 32 {
		threads := slices.Repeat([]stacks.Thread{{Name: "python", State: "S", Frames: frames}}, 5)
		incident.Processes = append(incident.Processes, stacks.Process{Rank: rank, Name: "python", Threads: threads})
	}
	return incident
}

func Benchmark500Runs(b *testing.B) {
	storeRuns(b)
	list := func(b *testing.B, detail record.Detail) []*record.Run {
		runs, err := record.List(detail)
		if err != nil || len(runs) != 500 {
			b.Fatalf("got %d runs, and the error %v", len(runs), err)
		}
		return runs
	}
	b.Run("list", func(b *testing.B) {
		for b.Loop() {
			Runs(list(b, record.Brief), Terminal{Columns: 120}, math.MaxInt)
		}
	})
	b.Run("find-job", func(b *testing.B) {
		for b.Loop() {
			if _, err := record.Read("48001"); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("page", func(b *testing.B) {
		for b.Loop() {
			if err := OverviewHTML(io.Discard, list(b, record.WithoutProcesses)); err != nil {
				b.Fatal(err)
			}
		}
	})
}
