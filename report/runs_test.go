package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/record"
)

// healthyRun returns a run of 100 minutes on two nodes.
func healthyRun(job, name string) *record.Run {
	return &record.Run{
		Dir:      "/home/u/.local/state/stepwatch/runs/" + job,
		Slurm:    &record.SlurmJob{ID: job, Name: name, NodeList: "gpu[000-001]"},
		Command:  []string{"torchrun", "train.py"},
		Host:     "gpu000",
		Nodes:    []string{"gpu000", "gpu001"},
		Started:  atMinute(0),
		Ended:    atMinute(100),
		State:    record.Finished,
		ExitCode: new(0),
		Attempts: []record.Attempt{attemptAt(1, 0, 2, 100, 100)},
	}
}

// hungRun is healthyRun with a hang of rank 1, which is on gpu000.
func hungRun(job, name string) *record.Run {
	run := healthyRun(job, name)
	withHang := runWithOneHang(2)
	run.Attempts = withHang.Attempts
	run.Incidents = withHang.Incidents
	return run
}

// slowRun is healthyRun with a slowdown from minute 20 to minute 40.
func slowRun(job, name string) *record.Run {
	const summary = "the steps come at 0.4/s instead of 1.7/s"
	run := healthyRun(job, name)
	run.Attempts[0].Slowdowns = []record.Slowdown{{Started: atMinute(20), Ended: atMinute(40), Summary: summary}}
	run.Notices = []record.Event{{Attempt: 1, Warning: record.WarningSlowdown, Message: "warning: " + summary}}
	return run
}

// nightOfRuns has runs with and without trouble, and with names and paths that are hard to fit.
func nightOfRuns() []*record.Run {
	failed := hungRun("48213_12", "sweep-over-learning-rates-lr=0.0003")
	failed.State = record.Failed
	failed.ExitCode = new(124)
	outsideSlurm := slowRun("", "")
	outsideSlurm.Slurm = nil
	outsideSlurm.ShortPath = "/scratch/u/my experiment"
	return []*record.Run{failed, healthyRun("48212", "学習\x1b[2J"), hungRun("48211", "llama"), outsideSlurm}
}

func TestRunsInAPipeHaveOneWholeLineEach(t *testing.T) {
	var got []string
	for line := range strings.Lines(Runs(nightOfRuns(), Terminal{}, 1)) {
		got = append(got, strings.Join(strings.Fields(line), " "))
	}
	wantText(t, strings.Join(got, "\n"), `JOB NAME STARTED LENGTH STATE ATTEMPTS LOST TROUBLE
48213_12 sweep-over-learning-rates-lr=0.0003 2026-01-01 22:00 1h40m failed (124) 2 10m0s rank-stuck: rank 1 on gpu000
48212 学習\x1b[2J 2026-01-01 22:00 1h40m finished 1 -
48211 llama 2026-01-01 22:00 1h40m finished 2 10m0s rank-stuck: rank 1 on gpu000
'/scratch/u/my experiment' torchrun train.py 2026-01-01 22:00 1h40m finished 1 - slowdown`)
}

func TestRunsOnANarrowTerminal(t *testing.T) {
	wantText(t, Runs(nightOfRuns(), Terminal{Columns: 80}, math.MaxInt), `
JOB       NAME           STARTED           LENGTH  STATE         ATTEMPTS  LOST
48213_12  sweep-…0.0003  2026-01-01 22:00  1h40m   failed (124)  2         10m0s
          rank-stuck: rank 1 on gpu000
48212     学習\x1b[2J    2026-01-01 22:00  1h40m   finished      1         -
48211     llama          2026-01-01 22:00  1h40m   finished      2         10m0s
          rank-stuck: rank 1 on gpu000
'/scratch/u/my experiment'
          torchr…ain.py  2026-01-01 22:00  1h40m   finished      1         -
          slowdown

4 runs, 3 with trouble. Run "stepwatch report JOB" for the details of one.
Node gpu000 had the rank at fault in 2 of the 4 listed runs that used it.
`[1:])
}

func TestRunsKeepTheirJobsAndTroubleAtAnyWidth(t *testing.T) {
	const leastColumnsThatFit = 75
	for columns := 1; columns < 200; columns++ {
		text := Runs(nightOfRuns(), Terminal{Columns: columns}, 3)
		wantParts(t, text, "48213_12", "rank 1 on gpu000", "48212", "48211", "4 runs", "1 earlier run")
		for line := range strings.SplitSeq(text, "\n") {
			if columns >= leastColumnsThatFit && displayWidth(line) > columns {
				t.Fatalf("this does not fit in %d columns:\n%s", columns, text)
			}
		}
	}
}

func TestTrouble(t *testing.T) {
	for want, change := range map[string]func(*record.Run){
		"":           func(r *record.Run) { r.Notices = []record.Event{{Kind: record.Warned}} },
		"quiet":      func(r *record.Run) { r.QuietSeconds = 600 },
		"failed":     func(r *record.Run) { r.State = record.Failed },
		"dead":       func(r *record.Run) { r.State = record.Dead },
		"time-limit": func(r *record.Run) { r.State = record.OutOfTime },
		"incident":   func(r *record.Run) { r.Incidents = []record.Incident{{}} },
		"damaged":    func(r *record.Run) { r.Damage = []string{"line 3"} },
		"relaunch":   func(r *record.Run) { r.Attempts[0].Relaunches = []record.Relaunch{{Time: atMinute(9)}} },
		"slowdown":   func(r *record.Run) { *r = *slowRun("5", "") },
		"stall":      func(r *record.Run) { r.Notices = []record.Event{{Kind: record.Stalled}} },
		"nan-loss":   func(r *record.Run) { r.Notices = []record.Event{{Warning: record.WarningNaNLoss}} },
	} {
		run := healthyRun("5", "")
		change(run)
		wantText(t, strings.Join(Trouble(run), " "), want)
		if strings.Contains(renderPage(t, run), "Nothing went wrong") {
			t.Errorf("the page of a run with the trouble %q, or with a warning, says that nothing went wrong", want)
		}
	}
	for _, state := range []string{record.Running, record.Cancelled, "requeued"} {
		wantText(t, strings.Join(Trouble(&record.Run{State: state}), " "), "")
	}
}

func TestRepeatCulprits(t *testing.T) {
	runWith := func(incidents ...record.Incident) *record.Run {
		return &record.Run{Nodes: []string{"a", "b", "c"}, Incidents: incidents}
	}
	on := func(host string, cause diagnose.Cause, culprits ...int) record.Incident {
		return record.Incident{Host: host, Diagnosis: diagnose.Diagnosis{Cause: cause, Culprits: culprits}}
	}
	onTwoNodes := on("a", diagnose.Storage, 0, 8)
	onTwoNodes.Groups = []diagnose.Group{{Ranks: []int{0, 8}, Hosts: []string{"a", "b"}}}
	requested := on("a", diagnose.RankStuck, 0)
	requested.Trigger = string(diagnose.TriggerRequested)
	badGPU := on("c", diagnose.GPUFault)
	badGPU.GPUs = []gpu.GPU{{Host: "c", Verdict: probes.Unhealthy}}
	withoutCulprit := on("a", diagnose.CollectiveHang) // Its host is only the leader's.

	runs := []*record.Run{
		runWith(slices.Repeat([]record.Incident{on("a", diagnose.Crash, 0)}, 4)...),
		runWith(onTwoNodes, requested, withoutCulprit, on("b", diagnose.NodeLost)),
		runWith(badGPU, on("b", diagnose.RankStuck, 8), badGPU),
		runWith(on("c", diagnose.RankDied, 16)),
		runWith(badGPU),
		{Nodes: []string{"b"}},
	}
	wantText(t, fmt.Sprint(RepeatCulprits(runs)),
		"[{c 3 5 map[gpu-fault:3 rank-died:1] [2 3 4]} {b 2 6 map[node-lost:1 rank-stuck:1] [1 2]}]")
	wantText(t, describeCulprit(onTwoNodes), "storage: ranks 0,8 on a, b")
	wantText(t, describeCulprit(withoutCulprit), "collective-hang")
	wantText(t, describeCulprit(badGPU), "gpu-fault on c")
}

func TestASlowdownIsToldOnce(t *testing.T) {
	run := slowRun("5", "")
	text := Run(run)
	wantParts(t, text, "attempt 1:", "slowdown from 22:20:00, for 20m0s: the steps come at 0.4/s")
	page := renderPage(t, run)
	wantParts(t, page, `<rect class="slow" x="200.0" width="200.0"`, "<td>slowdown<td>from 22:20:00, for 20m0s")
	if strings.Contains(text+page, "warning: ") {
		t.Errorf("the warning repeats the slowdown:\n%s", text)
	}

	run.Attempts[0].Slowdowns[0].Ended = time.Time{}
	wantParts(t, Run(run), "for 1h20m0s: ")
	run.Attempts[0].Slowdowns = nil // The event has been lost.
	wantParts(t, Run(run), "warning: the steps come")
}

func TestAReportNamesItsJobAndAllItsNodes(t *testing.T) {
	run := healthyRun("5_7", "sweep")
	run.Nodes = nil
	for i := range 100 {
		run.Nodes = append(run.Nodes, fmt.Sprintf("gpu%03d", i))
	}
	wantParts(t, Run(run), slices.Concat([]string{"job      5_7 (sweep)", "gpu[", "nodes "}, run.Nodes)...)
	wantParts(t, renderPage(t, run), slices.Concat([]string{"Job 5_7: sweep", "100 nodes"}, run.Nodes)...)
}
