package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// shortTimeoutFlags make stepwatch find a hang after the first step soon, but leave the job ample time to start.
const shortTimeoutFlags = "--timeout 1 --startup-timeout 120"

// succeedsOnRestartScript takes one step, and then fails unless this is the second attempt.
const succeedsOnRestartScript = `
	stepwatch beat
	[ $STEPWATCH_ATTEMPT = 2 ]`

// These functions return the contents of the fake driver's library. All tests share one build of each.
var (
	currentFakeDriver = sync.OnceValues(func() ([]byte, error) { return buildFakeDriver("current.so") })
	oldFakeDriver     = sync.OnceValues(func() ([]byte, error) { return buildFakeDriver("old.so", "-DOLD_DRIVER") })
)

func buildFakeDriver(name string, flags ...string) ([]byte, error) {
	path := filepath.Join(stageDir, "fake-driver-"+name)
	args := append([]string{"-shared", "-fPIC", "-o", path, "testdata/driver.c"}, flags...)
	if output, err := exec.Command("gcc", args...).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("cannot compile the fake driver: %w\n%s", err, output)
	}
	return os.ReadFile(path)
}

// withFakeDriver makes stepwatch and the job load testdata/driver.c as NVIDIA's driver. The fault is "" for none, "old"
// for an old driver, or a name from driver.c. To change the fault later, write its name to the file "fault".
func (h *home) withFakeDriver(fault string) *home {
	needProgram(h.t, "gcc")
	build := currentFakeDriver
	if fault == "old" {
		build = oldFakeDriver
	}
	library, err := build()
	must(h.t, err)
	h.write("driver/libcuda.so.1", string(library))
	h.write("driver/libnvidia-ml.so.1", string(library))
	return h.withEnv("LD_LIBRARY_PATH="+h.path("driver"), "FAKE_GPU="+fault)
}

func TestProbe(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		fault string
		// visible is the value of CUDA_VISIBLE_DEVICES, if that variable is set.
		visible string
		code    int
		// want is the result of summarizeGPUReport.
		want string
	}{
		{fault: "", code: 0, want: "0 healthy ok, 1 healthy ok"},
		{fault: "wrong-result", code: 1, want: "0 healthy ok, 1 unhealthy wrong-result"},
		{fault: "wrong-result", visible: "0", code: 0, want: "0 healthy ok"},
		{fault: "wrong-result", visible: "1", code: 1, want: "1 unhealthy wrong-result"},
		{fault: "ecc", code: 1, want: "0 healthy ok, 1 unhealthy ecc"},
		{fault: "lost", code: 1, want: "0 healthy ok, 1 unhealthy gpu-lost"},
		{fault: "lost", visible: "0", code: 0, want: "0 healthy ok"},
		{fault: "needs-reset", code: 1, want: "0 healthy ok, 1 unhealthy needs-recovery"},
		{fault: "kernel-hangs", code: 1, want: "0 healthy ok, 1 unhealthy timeout"},
		{fault: "home-stalls", code: 0, want: "0 healthy ok, 1 healthy ok"},
		{fault: "init-hangs", code: 2, want: "0 unknown timeout, 1 unknown timeout"},
		{fault: "compiler-hangs", visible: "1", code: 2, want: "1 unknown timeout"},
		{fault: "foreign-libcuda", code: 2, want: "0 unknown driver-mismatch, 1 unknown driver-mismatch"},
		{fault: "memory-full", code: 2, want: "0 healthy ok, 1 unknown memory-full"},
		{fault: "in-use", code: 2, want: "0 healthy ok, 1 unknown memory-held"},
		{fault: "exclusive", code: 2, want: "0 healthy ok, 1 unknown exclusive-mode"},
		{fault: "no-jit", code: 2, want: "0 healthy ok, 1 unknown no-jit"},
		{fault: "hot", visible: "1", code: 2, want: "1 unknown slowdown"},
		{fault: "peer-slow", code: 1, want: "0 healthy ok, 1 unhealthy peer-slow"},
		{fault: "busy-host", code: 0, want: "0 healthy ok, 1 healthy ok"},
		{fault: "peer-drops", code: 1, want: "0 healthy ok, 1 unhealthy peer-wrong-result"},
		{fault: "peer-hangs", code: 1, want: "0 healthy ok, 1 unhealthy peer-timeout"},
		{fault: "no-peers", code: 0, want: "0 healthy ok, 1 healthy ok"},
		{fault: "mig", visible: "MIG-b2", code: 0, want: "1 healthy ok"},
		{fault: "old", code: 2, want: "0 unknown old-driver, 1 unknown old-driver"},
		// Without NVML, the GPUs are still tested through CUDA, but their indices are unknown.
		{fault: "nvml-hangs", code: 0, want: "-1 healthy ok, -1 healthy ok, timeout"},
		{fault: "nvml-crashes", code: 0, want: "-1 healthy ok, -1 healthy ok, nvml-failed"},
	} {
		t.Run(c.fault+"/"+c.visible, func(t *testing.T) {
			hangs := strings.HasSuffix(c.fault, "hangs")
			if hangs {
				skipIfShort(t)
			}
			h := quickTest(t).withFakeDriver(c.fault)
			if c.visible != "" {
				h.withEnv("CUDA_VISIBLE_DEVICES=" + c.visible)
			}
			if hangs {
				h.withEnv("STEPWATCH_PROBE_TIMEOUT=10")
			}
			result := decodeStdout[gpu.Report](h.run(c.code, "probe", "--json"))
			equal(t, "the result", summarizeGPUReport(result), c.want)
		})
	}
}

// summarizeGPUReport lists the index, verdict and reason of each GPU, and then the reasons that concern no single GPU.
func summarizeGPUReport(result gpu.Report) string {
	var parts []string
	for _, g := range result.GPUs {
		parts = append(parts, fmt.Sprintf("%d %s %s", g.Index, g.Verdict, probes.WorstFinding(g.Findings).Reason))
	}
	for _, finding := range result.Findings {
		parts = append(parts, finding.Reason)
	}
	return strings.Join(parts, ", ")
}

func TestProbeWithoutGPUsIsUnknown(t *testing.T) {
	j := quickTest(t).withEnv("CUDA_VISIBLE_DEVICES=").run(2, "probe")
	matches(t, j.stdout.String(), `verdict: unknown\n$`)
	equal(t, "stderr", j.stderr.String(), "")
}

func TestUnhealthyGPUEndsTheRun(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{
		"hang":  stuckInCUDAScript,
		"crash": "import stepwatch; stepwatch.beat(); exit(3)",
	} {
		t.Run(name, func(t *testing.T) {
			if name == "hang" {
				skipIfShort(t)
			}
			h := quickTest(t).withFakeDriver("wrong-result")
			j := h.run(75, splitArgs(shortTimeoutFlags, "python", "-c", script)...)
			matches(t, j.stderr.String(),
				`GPUs +1 unhealthy, 1 healthy\n +GPU 1 \(Fake, GPU-a1.*got 1 of \d+ values wrong`,
				`action +cordon`)
			matches(t, h.runSummary(), `^1 attempts; gpu-fault \[0?\] cordon$`)
		})
	}
}

func TestUnknownGPUDoesNotEndTheRun(t *testing.T) {
	h := quickTest(t).withFakeDriver("memory-full")
	h.run(0, "sh", "-c", succeedsOnRestartScript)
	h.wantRunSummary("2 attempts; crash [] restart")
}

// While the GPU's memory is busy, a job that waits in CUDA is working. So --busy-timeout applies, and not --timeout.
func TestComputingGPUIsWork(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t).withFakeDriver("computing")
	const flags = shortTimeoutFlags + " --busy-timeout 4 --max-restarts 0"
	h.run(124, splitArgs(flags, "python", "-c", stuckInCUDAScript)...)
	incident := h.onlyIncident()
	equal(t, "the trigger", incident.Trigger, "busy")
	matches(t, incident.Work, `GPU 1 .* memory 30% busy`)
}
