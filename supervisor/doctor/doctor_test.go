package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
)

// wantResult checks a result's message, and the start of its remedy. An empty remedy stands for a check that works.
func wantResult(t *testing.T, got Result, message, remedy string) {
	t.Helper()
	works := remedy == ""
	remedyFits := strings.HasPrefix(got.Remedy, remedy) && (got.Remedy == "") == works
	if got.Works != works || !strings.Contains(got.Message, message) || !remedyFits {
		t.Errorf("got %+v, want the message %q and the remedy %q", got, message, remedy)
	}
}

func TestHookResult(t *testing.T) {
	wantResult(t, hookResult(stepHookLoaded, "py"), "loads in py", "")
	wantResult(t, hookResult(stepHookMissing, "py"), "py does not load the hook", "start Python without -S")
	wantResult(t, hookResult(stepPythonFailed, "py"), "py is missing", "activate your training's")
	wantResult(t, hookResult(stepNoHeartbeat, "py"), "could not report its steps", "make /dev/shm")
}

func TestStacksResult(t *testing.T) {
	rankIn := func(function string) stacks.Process {
		return stacks.Process{Python: "3.12", Threads: []stacks.Thread{{Frames: []stacks.Frame{{Function: function}}}}}
	}
	shell := rankIn("wait4")
	shell.Rank = launcher.NoRank
	withShell := func(rank stacks.Process) Result { return stacksResult([]stacks.Process{rank, shell}) }

	wantResult(t, withShell(rankIn(pythonFunction)), "those of Python 3.12", "")
	wantResult(t, withShell(rankIn("nanosleep")), "no Python stack", "")
	wantResult(t, withShell(stacks.Process{Problem: "ptrace is denied"}), "ptrace is denied", "allow ptrace")
	wantResult(t, withShell(stacks.Process{}), "cannot read the stacks", "allow ptrace")
}

func TestGPUResult(t *testing.T) {
	gpuWith := func(cuda probes.Verdict, message string) gpu.GPU {
		return gpu.GPU{Findings: []probes.Finding{
			{Check: "nvml", Verdict: probes.Healthy, Message: "answers"},
			{Check: "cuda", Verdict: cuda, Message: message},
		}}
	}
	var report host.Report
	wantResult(t, gpuResult("cuda", report), "no GPU is visible", "run doctor on a GPU node")

	report.GPUs = []gpu.GPU{gpuWith(probes.Healthy, "computes"), gpuWith(probes.Unhealthy, "wrong result")}
	wantResult(t, gpuResult("nvml", report), "2 GPUs: answers", "")
	wantResult(t, gpuResult("cuda", report), "wrong result", "run stepwatch probe")

	report.Findings = []probes.Finding{{Check: "nvml", Verdict: probes.Unknown, Reason: gpu.NoDriver, Message: "none"}}
	wantResult(t, gpuResult("nvml", report), "none", "run doctor on a GPU node")
}

func TestCheckStateDir(t *testing.T) {
	state := t.TempDir()
	t.Setenv("XDG_STATE_HOME", state)
	wantResult(t, checkStateDir(), "go to "+state, "")
	if left, _ := os.ReadDir(filepath.Join(state, "stepwatch")); len(left) > 0 {
		t.Errorf("the check has left %v behind", left)
	}

	t.Setenv("XDG_STATE_HOME", os.DevNull)
	wantResult(t, checkStateDir(), "not a directory", "set XDG_STATE_HOME")
}
