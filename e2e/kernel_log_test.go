package e2e

import (
	"os"
	"strings"
	"testing"
)

// fakeHostScript mounts the home's files over the kernel's, and then runs stepwatch as "nobody". The script runs in a
// mount namespace of its own.
const fakeHostScript = `
	mount --bind cpuinfo /proc/cpuinfo
	mount --bind bus /sys/bus
	mount --bind class /sys/class
	mount -t tmpfs -o mode=755 devices /dev
	mknod -m 666 /dev/null c 1 3
	mknod -m 666 /dev/zero c 1 5
	mknod -m 666 /dev/urandom c 1 9
	mkdir -m 1777 /dev/shm
	ln -s $PWD/kmsg /dev
	exec setpriv --reuid nobody --regid nogroup --clear-groups stepwatch "$@"`

// infiniBandStateFile holds the state of the fake host's only InfiniBand port. The path is relative to the home.
const infiniBandStateFile = "class/infiniband/mlx5_0/ports/1/state"

// startOnFakeHost starts stepwatch on a host whose GPUs are behind an IOMMU, and which these files describe:
//
//   - "kmsg" is the kernel's log. It starts with an old Xid, and the job may append to it.
//   - infiniBandStateFile shows an active port, and the job may overwrite it.
//   - "cpuinfo" is /proc/cpuinfo. It shows an Intel CPU, unless the test has written the file.
func (h *home) startOnFakeHost(args ...string) *job {
	needRoot(h.t)
	if h.read("cpuinfo") == "" {
		h.write("cpuinfo", "vendor_id\t: GenuineIntel\n")
	}
	for _, bus := range []string{"0000:3a:00.0", "0000:3b:00.0"} {
		h.write("bus/pci/devices/"+bus+"/iommu_group/type", "DMA-FQ\n")
	}
	const oldXid = "4,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"
	must(h.t, os.Chmod(h.write("kmsg", oldXid), 0o666))
	must(h.t, os.Chmod(h.write(infiniBandStateFile, "4: ACTIVE\n"), 0o666))
	j := h.command(append([]string{"unshare", "--mount", "sh", "-ec", fakeHostScript, "sh"}, args...)...)
	j.SysProcAttr.Credential = nil // Only root can mount.
	return j.start()
}

// dmarFault is the record in /dev/kmsg for a transfer of GPU 1 that the IOMMU has blocked.
const dmarFault = `3,9,9,-;DMAR: [DMA Write NO_PASID] Request device [3b:00.0] fault addr 0xfb139000` +
	` [fault reason 0x05] PTE Write access is not set`

// The IOMMU breaks copies between the GPUs, so the first collective never ends.
func TestBrokenPeerCopies(t *testing.T) {
	t.Parallel()
	// Each rank appends its argument to the kernel's log, and then waits for a message that never comes.
	const script = `
import ctypes, os, sys
ctypes.CDLL("libcuda.so.1")
print(sys.argv[1], file=open("kmsg", "a"), flush=True)
from mpi4py import MPI
MPI.COMM_WORLD.recv()`
	const (
		slowCopies = `copies to GPU 0 run at 0.0\d GB/s`
		remedy     = `iommu +the IOMMU translates .* iommu=pt`
	)
	t.Run("are proven by the kernel's log", func(t *testing.T) {
		h := slowTest(t).withFakeDriver("peer-slow")
		j := h.startOnFakeHost(h.mpirun("openmpi", 2, "python", "-c", script, dmarFault)...).wantExit(75)
		matches(t, j.stderr.String(), slowCopies, remedy,
			`certain hang.*\n.*gpu-fault: GPU 1: the IOMMU blocks its transfers: DMAR`)
	})
	t.Run("are found by the probe alone", func(t *testing.T) {
		h := slowTest(t).withFakeDriver("peer-slow")
		mpirun := h.mpirun("openmpi", 2, "python", "-c", script, "")
		j := h.startOnFakeHost(splitArgs("--timeout 3", mpirun...)...).wantExit(75)
		matches(t, j.stderr.String(), slowCopies, remedy)
		h.wantRunSummary("1 attempts; gpu-fault [] cordon")
	})
	t.Run("do not explain a crash", func(t *testing.T) {
		quickTest(t).withFakeDriver("peer-slow").run(0, "sh", "-c", succeedsOnRestartScript)
	})
}

func TestKernelLog(t *testing.T) {
	t.Parallel()
	const (
		switchError    = "4,9,9,-;nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): "
		deadSwitchPort = switchError + "20034, Fatal, Link 30 LTSSM Fault Up"
		cordoned       = "1 attempts; gpu-fault [] cordon"
		crashed        = "1 attempts; crash [] stop"
	)
	for name, c := range map[string]struct {
		// The job takes a step, appends kmsg to the kernel's log unless kmsg is empty, and then runs script.
		kmsg, script string
		// awaitsWarning makes the job wait for stepwatch's warning before it runs script.
		awaitsWarning bool
		code          int
		summary       string
	}{
		"a fatal NVLink error": {
			kmsg:   "4,9,9,-;NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE Fatal XC1 i0 Link 02",
			script: "sleep 600", code: 75, summary: cordoned,
		},
		"another device": {
			kmsg:   strings.Replace(dmarFault, "3b", "5e", 1),
			script: "exit 3", code: 3, summary: crashed,
		},
		"an OOM kill": {
			kmsg:   "3,9,9,-;Memory cgroup out of memory: Killed process $$ (sh) total-vm:9kB",
			script: "kill -9 $$", code: 137, summary: "1 attempts; oom [] stop",
		},
		"a port of a lone job": {
			script: "echo '1: DOWN' >" + infiniBandStateFile + "; exit 3", code: 3, summary: crashed,
		},
		"a lost GPU with no Xid": {
			kmsg:   "4,9,9,-;NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
			script: "sleep 600", code: 75, summary: cordoned,
		},
		"a dead NVSwitch": {
			kmsg:   switchError + "23001, Fatal, Link 04 ingress SRC-VC buffer overflow",
			script: "sleep 600", code: 75, summary: cordoned,
		},
		"a dead switch port": {kmsg: deadSwitchPort, script: "exit 3", code: 75, summary: cordoned},
		"a switch port that the job outlives": {
			kmsg: deadSwitchPort, awaitsWarning: true,
			script: "sleep 3; stepwatch beat; exit 3", code: 3, summary: crashed,
		},
		"a program's own bad transfer": {kmsg: dmarFault, script: "exit 3", code: 3, summary: crashed},
	} {
		t.Run(name, func(t *testing.T) {
			if c.awaitsWarning {
				skipIfShort(t)
			}
			h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=0,1")
			script := "stepwatch beat\n"
			if c.kmsg != "" {
				script += `echo "` + c.kmsg + `" >>kmsg` + "\n"
			}
			if c.awaitsWarning {
				script += "until [ -e warned ]; do sleep 0.1; done\n"
			}
			j := h.startOnFakeHost("--max-restarts", "0", "sh", "-c", script+c.script)
			if c.awaitsWarning {
				j.awaitOutput("warning: .*left alone")
				h.write("warned", "")
			}
			j.wantExit(c.code)
			h.wantRunSummary(c.summary)
		})
	}
	t.Run("before a probe", func(t *testing.T) {
		j := quickTest(t).withFakeDriver("").startOnFakeHost("probe").wantExit(0)
		matches(t, j.stdout.String(),
			`kernel: unknown: logged earlier for GPU 1: NVRM: Xid`,
			`ib: healthy: 1 of 1`,
			`iommu: unknown: .*iommu=pt`)
	})
}
