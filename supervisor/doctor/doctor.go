// Package doctor tries what stepwatch depends on, and says how to mend what does not work.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/health"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/output"
)

const patience = 20 * time.Second

// Result is the outcome of one trial. One that works has no remedy.
type Result struct {
	Check   string `json:"check"`
	Works   bool   `json:"works"`
	Message string `json:"message"`
	Remedy  string `json:"remedy,omitempty"`
}

func works(check, message string) Result { return Result{Check: check, Works: true, Message: message} }

func fails(check, message, remedy string) Result { return Result{check, false, message, remedy} }

// Examine runs all trials. python is the interpreter to try.
func Examine(ctx context.Context, python string) []Result {
	results := slices.Concat(tryJob(ctx, python), tryGPUs(ctx), []Result{tryLog(), tryState()})
	for _, right := range cordon.Permissions(ctx) {
		results = append(results, Result{right.Action, right.Remedy == "", right.Message, right.Remedy})
	}
	return results
}

// patient beats 1 if the hook is in it, and 2 if not.
const patient = `import sys, time, stepwatch
def patient():
    stepwatch.beat(1 if "_stepwatch_imports" in sys.modules else 2)
    time.sleep(60)
patient()`

// tryJob supervises a real one.
func tryJob(ctx context.Context, python string) []Result {
	config := node.Config{Inject: true, Restarts: true, KillAfter: time.Second, ReapTimeout: time.Second, Warn: func(error) {}}
	config.Stdout, config.Stderr = output.Sinks(1, 2)
	const quietly = `"$0" -c "$1" 2>/dev/null || { "$2" beat --step 3 && exec sleep 60; }`
	self, _ := os.Executable()
	job, _, err := node.New(config).Launch(1, []string{"/bin/sh", "-c", quietly, python, patient, self})
	if err != nil {
		return []Result{fails("job", err.Error(), "stepwatch needs /proc and /bin/sh")}
	}
	defer job.Close()
	defer job.Kill(false)
	var step int64
	for deadline := time.Now().Add(patience); step == 0 && time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		for _, news := range job.Poll().Events {
			step = news.Step
		}
	}
	hook := map[int64]Result{
		0: fails("hook", "no heartbeat has arrived", "make /dev/shm or /tmp writable, or point TMPDIR at a local folder that is"),
		1: works("hook", "it loads in "+python),
		2: fails("hook", python+" does not run it", "do not start Python with -S, or call stepwatch.beat() in the script"),
		3: fails("hook", python+" is missing, older than 3.9, or ignores PYTHONPATH", "activate your environment, or name it with --python; other programs need no hook"),
	}[step]

	read := fails("stacks", "no process could be read", "diagnoses will be coarser; allow ptrace, in a container with CAP_SYS_PTRACE")
	for _, p := range job.Snapshot(ctx).Processes {
		frames := p.Main().Frames
		switch {
		case p.Rank == launcher.NoRank:
		case p.Problem != "":
			read.Message = p.Problem
		case slices.ContainsFunc(frames, func(f stacks.Frame) bool { return f.Function == "patient" }):
			read = works("stacks", "native ones, and those of Python "+p.Python)
		case len(frames) > 0:
			read = works("stacks", "native ones")
		}
	}
	return []Result{read, hook}
}

func tryGPUs(ctx context.Context) (results []Result) {
	report := health.Probe(ctx, health.Config{Timeout: patience})
	for _, check := range []string{"nvml", "cuda"} {
		findings := slices.Clone(report.Findings)
		for _, g := range report.GPUs {
			findings = append(findings, g.Findings...)
		}
		findings = slices.DeleteFunc(findings, func(f probes.Finding) bool { return f.Check != check })
		switch worst := probes.Deciding(findings); {
		case worst.Verdict == probes.Healthy:
			results = append(results, works(check, fmt.Sprintf("%d GPUs: %s", len(report.GPUs), worst.Message)))
		case worst.Reason == gpu.NoDriver, len(report.GPUs) == 0:
			results = append(results, fails(check, cmp.Or(worst.Message, "no GPU is visible"), "run this on a node with GPUs, in a container with the driver mounted; without, only the GPU checks are off"))
		default:
			results = append(results, fails(check, worst.Message, "stepwatch probe tells more"))
		}
	}
	return results
}

func tryLog() Result {
	log := host.Tree("").OpenLog(false)
	defer log.Close()
	if log.Problem != nil {
		return fails("kernel log", "it cannot be read, so faults of the IOMMU go unseen; Xids still come from NVML", "an administrator can set kernel.dmesg_restrict=0")
	}
	return works("kernel log", "it can be read")
}

func tryState() Result {
	state, err := record.StateDir()
	if err == nil {
		trial := filepath.Join(state, ".doctor")
		err = guard.WithTimeout(patience, os.ErrDeadlineExceeded, func() error { return cmp.Or(record.WriteAtomically(trial, nil), os.Remove(trial)) })
	}
	if err != nil {
		return fails("records", err.Error(), "set XDG_STATE_HOME to a folder that all nodes can write")
	}
	return works("records", "they go to "+state)
}
