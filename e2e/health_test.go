package e2e

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"

	"stepwatch/probes"
	"stepwatch/probes/host"
)

// steppingScript is a job that never stalls. It runs until the file "done" appears.
const steppingScript = `
	while [ ! -e done ]; do
		stepwatch beat
		echo stepping
		sleep 0.1
	done`

// steppingScriptOnGPU is steppingScript for a job that the fake driver lists among the processes of one GPU.
func steppingScriptOnGPU(index int) string {
	return fmt.Sprintf("echo %d $$ >contexts", index) + steppingScript
}

// isReportedAtOnce is true for an Xid, which is an event. Other faults take seconds to show, in the next survey.
func isReportedAtOnce(fault string) bool { return strings.HasPrefix(fault, "xid-") }

func TestFatalFaultEndsAJobThatStillSteps(t *testing.T) {
	t.Parallel()
	for fault, message := range map[string]string{
		"xid-79":      "Xid 79: the GPU has fallen off the bus",
		"ecc-rises":   "1 uncorrected ECC errors since the launch",
		"lost":        "the GPU has fallen off the bus",
		"needs-reset": "the driver asks for a reset of the GPU",
	} {
		t.Run(fault, func(t *testing.T) {
			if !isReportedAtOnce(fault) {
				skipIfShort(t)
			}
			h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=GPU-a1")
			j := h.start("--timeout", "0", "sh", "-c", steppingScript)
			j.awaitOutput("stepping")
			h.write("fault", fault)
			matches(t, j.wantExit(75).stderr.String(),
				`the hardware has failed .*\n  cause    gpu-fault: GPU 1: `+message,
				`GPUs +1 unhealthy\n`)
			h.wantRunSummary("1 attempts; gpu-fault [] cordon")
			matches(t, h.run(0, "nodes").stdout.String(), `GPU 1 \(Fake, GPU-a1\S+\): `+message)
		})
	}
}

func TestFaultThatNeedNotEndTheJobIsAWarning(t *testing.T) {
	t.Parallel()
	for fault, warning := range map[string]string{
		"link-down":     "NVLink 2 has gone down.*left alone",
		"needs-drain":   "once its work is done.*left alone",
		"hot":           "the GPU is too hot",
		"remap-pending": "at the next reset",
		"xid-109":       "Xid 109",
		"xid-145":       "Xid 145",
		"xid-74":        "Xid 74",
		"nvml-crashes":  "no longer watched",
	} {
		t.Run(fault, func(t *testing.T) {
			if !isReportedAtOnce(fault) {
				skipIfShort(t)
			}
			h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
			const tell = `echo "$STEPWATCH_WARNING $STEPWATCH_SUMMARY" >>told`
			j := h.start("--on-warning", tell, "sh", "-c", steppingScript)
			j.awaitOutput("stepping")
			h.write("fault", fault)
			j.awaitOutput(`warning: .*` + warning)
			h.write("done", "")
			equal(t, "the number of messages", strings.Count(j.wantExit(0).stderr.String(), "stepwatch:"), 1)
			matches(t, h.read("told"), `^node-health .*`+warning+`.*\n$`)
		})
	}
}

// In each case GPU 1 reports an Xid while the job takes steps. Exit code 75 means that stepwatch has cordoned the node.
func TestOnlyTheJobsOwnGPUsCount(t *testing.T) {
	t.Parallel()
	const (
		mixedModels = "FAKE_MIXED=1 "
		inInstance2 = "FAKE_MIG=1 CUDA_VISIBLE_DEVICES=MIG-b2"
	)
	for _, c := range []struct {
		name, env, fault string
		// script is steppingScript unless it is set.
		script string
		code   int
	}{
		{name: "another is selected", env: "CUDA_VISIBLE_DEVICES=0", fault: "xid-79", code: 0},
		{name: "NVML lists the job on another", script: steppingScriptOnGPU(0), fault: "xid-79", code: 0},
		{name: "NVML lists the job on it", script: steppingScriptOnGPU(1), fault: "xid-79", code: 75},
		{name: "the job uses no GPU", fault: "xid-79", code: 0},
		{name: "CUDA counts in another order", env: mixedModels + "CUDA_VISIBLE_DEVICES=1", fault: "xid-79", code: 0},
		{name: "CUDA counts it first", env: mixedModels + "CUDA_VISIBLE_DEVICES=0", fault: "xid-79", code: 75},
		{name: "the Xid is the program's", env: "CUDA_VISIBLE_DEVICES=1", fault: "xid-31", code: 0},
		{name: "the Xid is of another MIG instance", env: inInstance2, fault: "xid-48-in-0", code: 0},
		{name: "the Xid is of its MIG instance", env: inInstance2, fault: "xid-48-in-2", code: 75},
	} {
		t.Run(c.name, func(t *testing.T) {
			if !strings.HasPrefix(c.env, mixedModels) {
				skipIfShort(t) // The quick subset keeps one case for each exit code.
			}
			h := quickTest(t).withFakeDriver("").withEnv(strings.Fields(c.env)...)
			j := h.start("sh", "-c", cmp.Or(c.script, steppingScript))
			j.awaitOutput("stepping")
			h.write("fault", c.fault)
			if c.code == 0 {
				eventually(t, "the event", func() bool {
					_, err := os.Stat(h.path("delivered"))
					return err == nil
				})
				sleepSeconds(3) // In this time stepwatch could survey the GPUs, take a snapshot and kill the job.
				h.write("done", "")
			}
			j.wantExit(c.code)
		})
	}
}

// After a crash, an NVLink that has gone down is a fault of the node. An NVLink that merely sleeps is no fault.
func TestNVLinkThatIsNotActive(t *testing.T) {
	t.Parallel()
	for fault, code := range map[string]int{"link-down": 75, "link-sleeps": 3} {
		t.Run(fault, func(t *testing.T) {
			quickTest(t).withFakeDriver("").run(code, "--max-restarts", "0", "sh", "-c", `
				stepwatch beat
				echo `+fault+` >fault
				exit 3`)
		})
	}
}

// The GPU reports an Xid only once stepwatch has begun to kill the job, so the Xid is not the cause of the hang.
func TestEventsOfOurOwnKillDoNotCount(t *testing.T) {
	h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
	h.run(0, splitArgs(shortTimeoutFlags+" --kill-after 120", "sh", "-c", `
		[ $STEPWATCH_ATTEMPT = 2 ] && exit
		on_term() {
			echo xid-119 >fault
			until [ -e delivered ]; do :; done
			exit
		}
		trap on_term TERM
		stepwatch beat
		sleep 600 &
		wait`)...)
	h.wantRunSummary("2 attempts; rank-stuck [0] restart")
}

// The GPU's memory stays in use for two seconds after a crash. The second attempt fails if it starts before then.
func TestRestartWaitsForTheMemory(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
	j := h.start("sh", "-c", `
		[ $STEPWATCH_ATTEMPT = 2 ] && exec test -e freed
		stepwatch beat
		echo in-use >fault
		echo dying
		exit 1`)
	j.awaitOutput("dying")
	sleepSeconds(2)
	h.write("freed", "")
	must(t, os.Remove(h.path("fault")))
	j.wantExit(0)
	equal(t, "the verdict", h.onlyIncident().GPUs[0].Verdict, probes.Healthy)
}

func TestBeforeTheLaunch(t *testing.T) {
	t.Parallel()
	const (
		launched          = "1 attempts"
		launchedWithFault = "1 attempts; gpu-fault [] none"
		cordoned          = "0 attempts; gpu-fault [] cordon"
	)
	for _, c := range []struct {
		name, fault, flags string
		code               int
		summary, message   string
	}{
		{name: "healthy", flags: "--check true", code: 0, summary: launched, message: `^$`},
		{
			name: "a bad GPU", fault: "remap-failed",
			code: 75, summary: cordoned, message: `node \S+ is unhealthy\n.*GPU 1: a bad row`,
		},
		{
			name: "a failed check", flags: "--check true --check false",
			code: 75, summary: cordoned, message: `--check "false" failed`,
		},
		{
			name: "an unclear check", flags: "--check no-such-check",
			code: 0, summary: launched,
			message: `warning: --check "no-such-check" ended with exit status 127.*not found`,
		},
		{
			name: "memory that is held", fault: "in-use",
			code: 0, summary: launched, message: `warning: GPU 1: other processes hold 64.0 GiB`,
		},
		{
			name: "a driver that hangs", fault: "nvml-hangs", flags: "--probe-timeout 2",
			code: 0, summary: launched, message: `not watched: NVML did not answer`,
		},
		{name: "an old driver", fault: "old", code: 0, summary: launched, message: `^$`},
		{
			name: "with no cordon", fault: "lost", flags: "--cordon off",
			code: 0, summary: launchedWithFault, message: `starts here all the same`,
		},
		{
			name: "observed", fault: "fabric", flags: "--observe",
			code: 0, summary: launchedWithFault, message: `NVLink fabric`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.fault == "nvml-hangs" {
				skipIfShort(t)
			}
			h := quickTest(t).withFakeDriver(c.fault)
			matches(t, h.run(c.code, splitArgs(c.flags, "true")...).stderr.String(), c.message)
			h.wantRunSummary(c.summary)
			isListed := h.run(0, "nodes", "--exclude-list").stdout.String() != "\n"
			equal(t, "whether the node is listed", isListed, c.code == 75)
		})
	}
}

func TestFaultThatWasAcceptedAtTheLaunchDoesNotStopARestart(t *testing.T) {
	h := quickTest(t).withFakeDriver("needs-reset").withEnv("CUDA_VISIBLE_DEVICES=1")
	h.run(0, "--cordon", "off", "--check", "false", "sh", "-c", succeedsOnRestartScript)
	h.wantRunSummary("2 attempts; gpu-fault [] none; crash [] restart")
}

// The check passes before the launch and fails after the crash. The last line of the check's output is the reason.
func TestCheckAfterAFailure(t *testing.T) {
	const check = `if [ -e broken ]; then echo fine so far; echo 'no mount, a, b'; exit 1; fi`
	j := quickTest(t).run(75, "--check", check, "sh", "-c", `
		stepwatch beat
		touch broken
		exit 3`)
	matches(t, j.stderr.String(), `gpu-fault: --check .* failed: no mount, a, b\n.*the first symptom was crash`)
}

func TestProbeRunsChecks(t *testing.T) {
	skipIfShort(t)
	// This check is itself a probe, which must not run the check again without end.
	h := quickTest(t).withFakeDriver("").withEnv("STEPWATCH_CHECK=stepwatch probe")
	h.run(0, "probe")
	h.run(1, "probe", "--check", "exit 1")
	h.run(2, "probe", "--check", "exit 2")
	result := decodeStdout[host.Report](h.run(2, "probe", "--json", "--check", "sleep 600", "--probe-timeout", "8"))
	equal(t, "the reason", result.Checks[0].Reason, "timeout")
}

// A GPU hangs after step 500, passes every probe, and hangs again after the first step of the restart.
func TestSecondHangOnTheSameGPU(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	hangAgainAfter := func(step int) []string {
		return splitArgs(shortTimeoutFlags, "python", "-c", fmt.Sprintf(`
import ctypes, os, stepwatch
cuda = ctypes.CDLL("libcuda.so.1")
print(1, os.getpid(), file=open("contexts", "w"), flush=True)
stepwatch.beat(500 if os.environ["STEPWATCH_ATTEMPT"] == "1" else %d)
cuda.cuStreamSynchronize()`, step))
	}
	t.Run("earlier is the GPU's fault", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("")
		j := h.run(75, hangAgainAfter(400)...)
		matches(t, j.stderr.String(), `cordon: the job hung again on GPU 1 \(Fake, GPU-a1\S+\), before step 500`)
		h.wantRunSummary("2 attempts; device-hang [0] restart; device-hang [0] cordon")
	})
	t.Run("at the same step is the program's", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("")
		h.run(124, hangAgainAfter(500)...)
		h.wantRunSummary("2 attempts; device-hang [0] restart; device-hang [0] stop")
		equal(t, "the cordoned nodes", h.run(0, "nodes").stdout.String(), "no node is cordoned\n")
	})
}
