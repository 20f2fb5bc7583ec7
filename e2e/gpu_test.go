package e2e

import (
	"fmt"
	"strings"
	"testing"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// withFakeDriver puts the fake driver of testdata/driver.c in the job's way, with a fault or none.
func (h *home) withFakeDriver(fault string) *home {
	for _, name := range []string{"libcuda.so.1", "libnvidia-ml.so.1"} {
		args := []string{"-shared", "-fPIC", "testdata/driver.c"}
		if fault == "old" {
			args = append(args, "-DOLD_DRIVER")
		}
		h.compile("gcc", "driver/"+name, args...)
	}
	return h.withEnv("LD_LIBRARY_PATH="+h.path("driver"), "FAKE_GPU="+fault)
}

func TestProbe(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		fault, visible string
		code           int
		want           string
	}{
		{"", "", 0, "0 healthy ok, 1 healthy ok"},
		{"wrong-result", "", 1, "0 healthy ok, 1 unhealthy wrong-result"},
		{"wrong-result", "0", 0, "0 healthy ok"},
		{"wrong-result", "1", 1, "1 unhealthy wrong-result"},
		{"ecc", "", 1, "0 healthy ok, 1 unhealthy ecc"},
		{"lost", "", 1, "0 healthy ok, 1 unhealthy gpu-lost"},
		{"lost", "0", 0, "0 healthy ok"},
		{"needs-reset", "", 1, "0 healthy ok, 1 unhealthy needs-recovery"},
		{"kernel-hangs", "", 1, "0 healthy ok, 1 unhealthy timeout"},
		{"home-stalls", "", 0, "0 healthy ok, 1 healthy ok"},
		{"init-hangs", "", 2, "0 unknown timeout, 1 unknown timeout"},
		{"compiler-hangs", "1", 2, "1 unknown timeout"},
		{"foreign-libcuda", "", 2, "0 unknown driver-mismatch, 1 unknown driver-mismatch"},
		{"memory-full", "", 2, "0 healthy ok, 1 unknown memory-full"},
		{"in-use", "", 2, "0 healthy ok, 1 unknown memory-held"},
		{"exclusive", "", 2, "0 healthy ok, 1 unknown exclusive-mode"},
		{"no-jit", "", 2, "0 healthy ok, 1 unknown no-jit"},
		{"hot", "1", 2, "1 unknown slowdown"},
		{"peer-slow", "", 1, "0 healthy ok, 1 unhealthy peer-slow"},
		{"peer-drops", "", 1, "0 healthy ok, 1 unhealthy peer-wrong-result"},
		{"peer-hangs", "", 1, "0 healthy ok, 1 unhealthy peer-timeout"},
		{"no-peers", "", 0, "0 healthy ok, 1 healthy ok"},
		{"mig", "MIG-b2", 0, "1 healthy ok"},
		{"old", "", 2, "0 unknown old-driver, 1 unknown old-driver"},
		{"nvml-hangs", "", 0, "-1 healthy ok, -1 healthy ok, timeout"},
		{"nvml-crashes", "", 0, "-1 healthy ok, -1 healthy ok, nvml-failed"},
	} {
		t.Run(c.fault+"/"+c.visible, func(t *testing.T) {
			h := quickTest(t).withFakeDriver(c.fault)
			if c.visible != "" {
				h.withEnv("CUDA_VISIBLE_DEVICES=" + c.visible)
			}
			if strings.HasSuffix(c.fault, "hangs") {
				h.withEnv("STEPWATCH_PROBE_TIMEOUT=10")
			}
			result := decodeStdout[gpu.Report](h.run(c.code, "probe", "--json"))
			var got []string
			for _, g := range result.GPUs {
				got = append(got, fmt.Sprintf("%d %s %s", g.Index, g.Verdict, probes.WorstFinding(g.Findings).Reason))
			}
			for _, finding := range result.Findings {
				got = append(got, finding.Reason)
			}
			equal(t, "the result", strings.Join(got, ", "), c.want)
		})
	}
}

func TestProbeWithoutGPUsIsUnknown(t *testing.T) {
	j := quickTest(t).withEnv("CUDA_VISIBLE_DEVICES=").run(2, "probe")
	matches(t, j.stdout.String(), `verdict: unknown\n$`)
	equal(t, "stderr", j.stderr.String(), "")
}

func TestUnhealthyGPUEndsTheRun(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{"hang": stuckInCUDAScript, "crash": "import stepwatch; stepwatch.beat(); exit(3)"} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t).withFakeDriver("wrong-result")
			j := h.run(75, splitArgs(shortTimeoutFlags, "python", "-c", script)...)
			matches(t, j.stderr.String(), `GPUs +1 unhealthy, 1 healthy\n +GPU 1 \(Fake, GPU-a1.*got 1 of \d+ values wrong`, `action +cordon`)
			matches(t, h.runSummary(), `^1 attempts; gpu-fault \[0?\] cordon$`)
		})
	}
}

func TestUnknownGPUDoesNotEndTheRun(t *testing.T) {
	h := quickTest(t).withFakeDriver("memory-full")
	h.run(0, "sh", "-c", `stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ]`)
	h.wantRunSummary("2 attempts; crash [] restart")
}

func TestComputingGPUIsWork(t *testing.T) {
	h := quickTest(t).withFakeDriver("computing")
	h.run(124, splitArgs("--timeout 1 --startup-timeout 120 --busy-timeout 4 --max-restarts 0", "python", "-c", stuckInCUDAScript)...)
	i := h.onlyIncident()
	equal(t, "the trigger", i.Trigger, "busy")
	matches(t, i.Work, `GPU 1 .* memory 30% busy`)
}

// shortTimeoutFlags finds a hang after the first step soon, without hurrying the start.
const shortTimeoutFlags = "--timeout 1 --startup-timeout 120"
