package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stepwatch/probes"
	"stepwatch/probes/host"
)

// steppingScript is a job that never stalls. It runs until the file "done" appears.
const steppingScript = `while [ ! -e done ]; do stepwatch beat; echo stepping; sleep 0.1; done`

// onGPU is stepping, with a context on a GPU of the fake driver.
func onGPU(index int) string { return fmt.Sprintf("echo %d $$ >contexts; %s", index, steppingScript) }

func TestFatalFaultEndsAJobThatStillSteps(t *testing.T) {
	t.Parallel()
	for fault, message := range map[string]string{
		"xid-79": "Xid 79: the GPU has fallen off the bus", "ecc-rises": "1 uncorrected ECC errors since the launch",
		"lost": "the GPU has fallen off the bus", "needs-reset": "the driver asks for a reset of the GPU",
	} {
		t.Run(fault, func(t *testing.T) {
			h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=GPU-a1")
			j := h.start("--timeout", "0", "sh", "-c", steppingScript)
			j.awaitOutput("stepping")
			h.write("fault", fault)
			matches(t, j.wantExit(75).stderr.String(), `the hardware has failed .*\n  cause    gpu-fault: GPU 1: `+message, `GPUs +1 unhealthy\n`)
			h.wantRunSummary("1 attempts; gpu-fault [] cordon")
			matches(t, h.run(0, "nodes").stdout.String(), `GPU 1 \(Fake, GPU-a1\S+\): `+message)
		})
	}
}

func TestFaultThatNeedNotEndTheJobIsAWarning(t *testing.T) {
	t.Parallel()
	for fault, warning := range map[string]string{
		"link-down": "NVLink 2 has gone down.*left alone", "needs-drain": "once its work is done.*left alone", "hot": "the GPU is too hot",
		"remap-pending": "at the next reset", "xid-109": "Xid 109", "xid-145": "Xid 145", "xid-74": "Xid 74", "nvml-crashes": "no longer watched",
	} {
		t.Run(fault, func(t *testing.T) {
			h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
			j := h.start("sh", "-c", steppingScript)
			j.awaitOutput("stepping")
			h.write("fault", fault)
			j.awaitOutput(`warning: .*` + warning)
			h.write("done", "")
			equal(t, "the number of messages", strings.Count(j.wantExit(0).stderr.String(), "stepwatch:"), 1)
		})
	}
}

func TestOnlyTheJobsOwnGPUsCount(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, env, script, fault string
		code                     int
	}{
		{"another is selected", "CUDA_VISIBLE_DEVICES=0", steppingScript, "xid-79", 0},
		{"NVML lists the job on another", "A=", onGPU(0), "xid-79", 0},
		{"NVML lists the job on it", "A=", onGPU(1), "xid-79", 75},
		{"the job uses no GPU", "A=", steppingScript, "xid-79", 0},
		{"CUDA counts in another order", "FAKE_MIXED=1 CUDA_VISIBLE_DEVICES=1", steppingScript, "xid-79", 0},
		{"CUDA counts it first", "FAKE_MIXED=1 CUDA_VISIBLE_DEVICES=0", steppingScript, "xid-79", 75},
		{"the Xid is the program's", "CUDA_VISIBLE_DEVICES=1", steppingScript, "xid-31", 0},
		{"the Xid is of another MIG instance", "FAKE_MIG=1 CUDA_VISIBLE_DEVICES=MIG-b2", steppingScript, "xid-48-in-0", 0},
		{"the Xid is of its MIG instance", "FAKE_MIG=1 CUDA_VISIBLE_DEVICES=MIG-b2", steppingScript, "xid-48-in-2", 75},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := quickTest(t).withFakeDriver("").withEnv(strings.Fields(c.env)...)
			j := h.start("sh", "-c", c.script)
			j.awaitOutput("stepping")
			h.write("fault", c.fault)
			if c.code == 0 {
				eventually(t, "the event", func() bool { _, err := os.Stat(h.path("delivered")); return err == nil })
				sleepSeconds(3) // a survey, and the look before a kill
				h.write("done", "")
			}
			j.wantExit(c.code)
		})
	}
}

func TestNVLinkThatIsNotActive(t *testing.T) {
	t.Parallel()
	for fault, code := range map[string]int{"link-down": 75, "link-sleeps": 3} {
		t.Run(fault, func(t *testing.T) {
			quickTest(t).withFakeDriver("").run(code, "--max-restarts", "0", "sh", "-c", "stepwatch beat; echo "+fault+" >fault; exit 3")
		})
	}
}

func TestEventsOfOurOwnKillDoNotCount(t *testing.T) {
	h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
	h.run(0, splitArgs(shortTimeoutFlags+" --kill-after 120", "sh", "-c", `
		[ $STEPWATCH_ATTEMPT = 2 ] && exit
		trap 'echo xid-119 >fault; until [ -e delivered ]; do :; done; exit' TERM
		stepwatch beat; sleep 600 & wait`)...)
	h.wantRunSummary("2 attempts; rank-stuck [0] restart")
}

func TestRestartWaitsForTheMemory(t *testing.T) {
	h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
	j := h.start("sh", "-c", `[ $STEPWATCH_ATTEMPT = 2 ] && exec test -e freed; stepwatch beat; echo in-use >fault; echo dying; exit 1`)
	j.awaitOutput("dying")
	sleepSeconds(2)
	h.write("freed", "")
	must(t, os.Remove(h.path("fault")))
	j.wantExit(0)
	equal(t, "the verdict", h.onlyIncident().GPUs[0].Verdict, probes.Healthy)
}

func TestBeforeTheLaunch(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, fault, flags string
		code               int
		want, message      string
	}{
		{"healthy", "", "--check true", 0, "1 attempts", `^$`},
		{"a bad GPU", "remap-failed", "", 75, "0 attempts; gpu-fault [] cordon", `node \S+ is unhealthy\n.*GPU 1: a bad row`},
		{"a failed check", "", "--check true --check false", 75, "0 attempts; gpu-fault [] cordon", `--check "false" failed`},
		{"an unclear check", "", "--check no-such-check", 0, "1 attempts", `warning: --check "no-such-check" ended with exit status 127.*not found`},
		{"memory that is held", "in-use", "", 0, "1 attempts", `warning: GPU 1: other processes hold 64.0 GiB`},
		{"a driver that hangs", "nvml-hangs", "--probe-timeout 2", 0, "1 attempts", `not watched: NVML did not answer`},
		{"an old driver", "old", "", 0, "1 attempts", `^$`},
		{"with no cordon", "lost", "--cordon off", 0, "1 attempts; gpu-fault [] none", `starts here all the same`},
		{"observed", "fabric", "--observe", 0, "1 attempts; gpu-fault [] none", `NVLink fabric`},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := quickTest(t).withFakeDriver(c.fault)
			matches(t, h.run(c.code, splitArgs(c.flags, "true")...).stderr.String(), c.message)
			h.wantRunSummary(c.want)
			equal(t, "whether the node is listed", h.run(0, "nodes", "--exclude-list").stdout.String() != "\n", c.code == 75)
		})
	}
}

func TestFaultThatWasAcceptedAtTheLaunchDoesNotStopARestart(t *testing.T) {
	h := quickTest(t).withFakeDriver("needs-reset").withEnv("CUDA_VISIBLE_DEVICES=1")
	h.run(0, "--cordon", "off", "--check", "false", "sh", "-c", `stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ]`)
	h.wantRunSummary("2 attempts; gpu-fault [] none; crash [] restart")
}

func TestCheckAfterAFailure(t *testing.T) {
	h := quickTest(t)
	j := h.run(75, "--check", `if [ -e broken ]; then echo fine so far; echo 'no mount, a, b'; exit 1; fi`, "sh", "-c", `stepwatch beat; touch broken; exit 3`)
	matches(t, j.stderr.String(), `gpu-fault: --check .* failed: no mount, a, b\n.*it showed as crash`)
}

func TestProbeRunsChecks(t *testing.T) {
	h := quickTest(t).withFakeDriver("").withEnv("STEPWATCH_CHECK=stepwatch probe")
	h.run(0, "probe")
	h.run(1, "probe", "--check", "exit 1")
	h.run(2, "probe", "--check", "exit 2")
	result := decodeStdout[host.Report](h.run(2, "probe", "--json", "--check", "sleep 600", "--probe-timeout", "8"))
	equal(t, "the reason", result.Checks[0].Reason, "timeout")
}

// A GPU hangs, passes every probe, and hangs again in the first step of the restart.
func TestSecondHangOnTheSameGPU(t *testing.T) {
	t.Parallel()
	const script = `
import ctypes, os, stepwatch
cuda = ctypes.CDLL("libcuda.so.1")
print(1, os.getpid(), file=open("contexts", "w"), flush=True)
stepwatch.beat(500 if os.environ["STEPWATCH_ATTEMPT"] == "1" else %d)
cuda.cuStreamSynchronize()`
	t.Run("earlier is the GPU's fault", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("")
		j := h.run(75, splitArgs(shortTimeoutFlags, "python", "-c", fmt.Sprintf(script, 400))...)
		matches(t, j.stderr.String(), `cordon: the job hung again on GPU 1 \(Fake, GPU-a1\S+\), before step 500`)
		h.wantRunSummary("2 attempts; device-hang [0] restart; device-hang [0] cordon")
	})
	t.Run("at the same step is the program's", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("")
		h.run(124, splitArgs(shortTimeoutFlags, "python", "-c", fmt.Sprintf(script, 500))...)
		h.wantRunSummary("2 attempts; device-hang [0] restart; device-hang [0] stop")
		equal(t, "the list", h.run(0, "nodes").stdout.String(), "no node is cordoned\n")
	})
}

// startOnFakeHost runs stepwatch where the file "kmsg" is the kernel's log, and the GPUs are behind an IOMMU.
// The file "cpuinfo" is /proc/cpuinfo, which shows an Intel CPU unless the test has written that file.
func (h *home) startOnFakeHost(args ...string) *job {
	needRoot(h.t)
	if h.read("cpuinfo") == "" {
		h.write("cpuinfo", "vendor_id\t: GenuineIntel\n")
	}
	h.write("kmsg", "4,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n")
	for _, bus := range []string{"0000:3a:00.0", "0000:3b:00.0"} {
		h.write("bus/pci/devices/"+bus+"/iommu_group/type", "DMA-FQ\n")
	}
	h.write("class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n")
	must(h.t, os.Chmod(h.path("kmsg"), 0o666))
	must(h.t, os.Chmod(h.path("class/infiniband/mlx5_0/ports/1/state"), 0o666))
	j := h.command(append([]string{"unshare", "--mount", "sh", "-ec", `
		mount --bind cpuinfo /proc/cpuinfo
		mount --bind bus /sys/bus; mount --bind class /sys/class; mount -t tmpfs -o mode=755 devices /dev
		mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/zero c 1 5; mknod -m 666 /dev/urandom c 1 9; mkdir -m 1777 /dev/shm; ln -s $PWD/kmsg /dev
		exec setpriv --reuid nobody --regid nogroup --clear-groups stepwatch "$@"`, "sh"}, args...)...)
	j.SysProcAttr.Credential = nil
	return j.start()
}

const dmarFault = `3,9,9,-;DMAR: [DMA Write NO_PASID] Request device [3b:00.0] fault addr 0xfb139000 [fault reason 0x05] PTE Write access is not set`

// The IOMMU breaks copies between the GPUs, so the first collective never ends.
func TestBrokenPeerCopies(t *testing.T) {
	t.Parallel()
	const script = `
import ctypes, os, sys
ctypes.CDLL("libcuda.so.1")
print(sys.argv[1], file=open("kmsg", "a"), flush=True)
from mpi4py import MPI
MPI.COMM_WORLD.recv()`
	remedies := []string{`copies to GPU 0 run at 0.0\d GB/s`, `iommu +the IOMMU translates .* iommu=pt`}
	t.Run("are proven by the kernel's log", func(t *testing.T) {
		h := slowTest(t).withFakeDriver("peer-slow")
		j := h.startOnFakeHost(h.mpirun("openmpi", 2, "python", "-c", script, dmarFault)...).wantExit(75)
		matches(t, j.stderr.String(), append(remedies, `certain hang.*\n.*gpu-fault: GPU 1: the IOMMU blocks its transfers: DMAR`)...)
	})
	t.Run("are found by the probe alone", func(t *testing.T) {
		h := slowTest(t).withFakeDriver("peer-slow")
		j := h.startOnFakeHost(splitArgs("--timeout 3", h.mpirun("openmpi", 2, "python", "-c", script, "")...)...).wantExit(75)
		matches(t, j.stderr.String(), remedies...)
		h.wantRunSummary("1 attempts; gpu-fault [] cordon")
	})
	t.Run("do not explain a crash", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("peer-slow")
		h.run(0, "sh", "-c", `stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ]`)
	})
}

func TestKernelLog(t *testing.T) {
	t.Parallel()
	const (
		sxid         = "nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): "
		afterWarning = "until [ -e warned ]; do sleep 0.1; done; "
		cordoned     = "1 attempts; gpu-fault [] cordon"
		crashed      = "1 attempts; crash [] stop"
	)
	logs := func(line string) string { return "echo '4,9,9,-;" + line + "' >>kmsg; " }
	for name, c := range map[string]struct {
		script string
		code   int
		want   string
	}{
		"a fatal NVLink error":   {`echo '4,9,9,-;NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE Fatal XC1 i0 Link 02' >>kmsg; sleep 600`, 75, "1 attempts; gpu-fault [] cordon"},
		"another device":         {`echo '` + strings.Replace(dmarFault, "3b", "5e", 1) + `' >>kmsg; exit 3`, 3, "1 attempts; crash [] stop"},
		"an OOM kill":            {`echo "3,9,9,-;Memory cgroup out of memory: Killed process $$ (sh) total-vm:9kB" >>kmsg; kill -9 $$`, 137, "1 attempts; oom [] stop"},
		"a port of a lone job":   {`echo '1: DOWN' >class/infiniband/mlx5_0/ports/1/state; exit 3`, 3, "1 attempts; crash [] stop"},
		"a lost GPU with no Xid": {logs("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.") + "sleep 600", 75, cordoned},
		"a dead NVSwitch":        {logs(sxid+"23001, Fatal, Link 04 ingress SRC-VC buffer overflow") + "sleep 600", 75, cordoned},
		"a dead switch port":     {logs(sxid+"20034, Fatal, Link 30 LTSSM Fault Up") + "exit 3", 75, cordoned},
		"a switch port that the job outlives": {
			logs(sxid+"20034, Fatal, Link 30 LTSSM Fault Up") + afterWarning + "sleep 3; stepwatch beat; exit 3", 3, crashed,
		},
		"a program's own bad transfer": {`echo '` + dmarFault + `' >>kmsg; exit 3`, 3, crashed},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=0,1")
			j := h.startOnFakeHost("--max-restarts", "0", "sh", "-c", "stepwatch beat; "+c.script)
			if strings.Contains(c.script, afterWarning) {
				j.awaitOutput("warning: .*left alone")
				h.write("warned", "")
			}
			j.wantExit(c.code)
			h.wantRunSummary(c.want)
		})
	}
	t.Run("before a probe", func(t *testing.T) {
		j := quickTest(t).withFakeDriver("").startOnFakeHost("probe").wantExit(0)
		matches(t, j.stdout.String(), `kernel: unknown: logged earlier for GPU 1: NVRM: Xid`, `ib: healthy: 1 of 1`, `iommu: unknown: .*iommu=pt`)
	})
}
