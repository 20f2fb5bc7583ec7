package host

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// treeOf returns a root directory with these files in it.
func treeOf(t *testing.T, files map[string]string) Root {
	t.Helper()
	tree := Root(t.TempDir())
	for name, content := range files {
		_ = os.MkdirAll(filepath.Dir(tree.path(name)), 0o755)
		if err := os.WriteFile(tree.path(name), []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return tree
}

func reasons(findings []probes.Finding) string {
	var words []string
	for _, f := range findings {
		words = append(words, string(f.Verdict), f.Reason)
	}
	return strings.Join(words, " ")
}

func summary(entry LogEntry) string {
	switch {
	case entry.Xid != nil:
		return strings.TrimSpace(fmt.Sprint(entry.Bus, " Xid ", entry.Xid.Code, " ", entry.Xid.Instance))
	case entry.Fault != nil:
		return strings.TrimSpace(entry.Bus + " " + entry.Fault.Reason)
	}
	return fmt.Sprint("killed ", entry.OOMKilledPID)
}

func TestLogLines(t *testing.T) {
	const (
		kernel = "4,1,1,-;"
		sxid   = kernel + "nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): "
	)
	lostLines := []string{
		"NVRM: The NVIDIA GPU 0000:18:00.0",
		"NVRM: (PCI ID: 10de:2330) installed in this system has",
		"NVRM: fallen off the bus and is not responding to commands.",
	}
	for _, c := range []struct{ record, want string }{
		{
			kernel + "NVRM: Xid (PCI:0001:3b:00): 79, pid='<unknown>', GPU has fallen off the bus.",
			"0001:3b:00.0 Xid 79",
		},
		{kernel + "NVRM: Xid (0000:03:00): 48, An uncorrectable double bit error", "0000:03:00.0 Xid 48"},
		{kernel + "NVRM: Xid (PCI:0000:03:00 GPU-I:05): 94, pid=7, Contained", "0000:03:00.0 Xid 94 5"},
		{kernel + "NVRM: Xid (PCI:0000:03:00 GPU-I:10 GPU-CI:00): 48, pid=7", "0000:03:00.0 Xid 48 10/0"},
		{kernel + "NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.", "0000:18:00.0 gpu-lost"},
		{kernel + "NVRM: GPU at 0000:18:00.0 has fallen off the bus.", "0000:18:00.0 gpu-lost"},
		{kernel + strings.Join(lostLines, `\x0a`), "0000:18:00.0 gpu-lost"},
		{kernel + strings.Join(lostLines, "\n"+kernel), "0000:18:00.0 gpu-lost"},
		{
			kernel + "NVRM: The NVIDIA GPU 0000:18:00.0 (PCI ID: 10de:1180) installed in this system is not supported",
			"",
		},
		{sxid + "20034, Fatal, Link 30 LTSSM Fault Up", "nvswitch-port"},
		{sxid + "22003, Fatal, Link 00 Minion Halt", "nvswitch"},
		{sxid + "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)", ""},
		{sxid + "20034, Severity 1 Engine instance 30 Sub-engine instance 00", ""},
		{
			kernel + "DMAR: [DMA Read NO_PASID] Request device [0x3b:00.0] fault addr 0xf000 [fault reason 0x06]",
			"0000:3b:00.0 iommu-fault",
		},
		{
			kernel + "DMAR: [DMA Write] Request device [af:00.0] PASID ffffffff fault addr b0139000",
			"0000:af:00.0 iommu-fault",
		},
		{
			kernel + "nvidia 0000:41:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x001f address=0xb0139070]",
			"0000:41:00.0 iommu-fault",
		},
		{
			kernel + "AMD-Vi: Event logged [IO_PAGE_FAULT device=0000:c1:00.0 domain=0x000d]\n SUBSYSTEM=pci",
			"0000:c1:00.0 iommu-fault",
		},
		{kernel + "snd_hda_intel 0000:41:00.1: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x001f address=0x1000]", ""},
		{kernel + "Out of memory: Killed process 4411 (python) total-vm:1kB", "killed 4411"},
		{kernel + "DMAR: [INTR-REMAP] Request device [f0:1f.0] fault index 0", ""},
		{kernel + `audit: type=1400 name="/tmp/NVRM: Xid (PCI:0000:3b:00): 79"`, ""},
		{"12,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, from a program that writes to the log", ""},
	} {
		log := treeOf(t, map[string]string{"dev/kmsg": c.record + "\n"}).OpenKernelLog(true)
		got := ""
		for _, entry := range log.Read() {
			got += summary(entry)
		}
		log.Close()
		if got != c.want {
			t.Errorf("%q gives %q, want %q", c.record, got, c.want)
		}
	}
	if log := treeOf(t, nil).OpenKernelLog(false); log.Problem.Verdict != probes.Unknown || log.Read() != nil {
		t.Error("a log that cannot be read must be unknown, and empty")
	}
}

func TestRouting(t *testing.T) {
	bridge := func(control uint16, size int) string {
		config := make([]byte, 4096)
		binary.LittleEndian.PutUint32(config[0x100:], 0x148<<20|0x01)
		binary.LittleEndian.PutUint32(config[0x148:], 0x0d)
		binary.LittleEndian.PutUint16(config[0x14e:], control)
		return string(config[:size])
	}
	for _, c := range []struct{ mode, config, want string }{
		{"identity", bridge(0, 4096), "healthy ok healthy ok"},
		{"DMA-FQ", bridge(0x1d, 4096), "unknown translating unknown redirecting"},
		{"", bridge(0x1d, 64), "unknown unreadable unknown unreadable"},
		{"identity", strings.Repeat("\xff", 4096), "healthy ok healthy ok"},
	} {
		const above = "sys/devices/pci0000:00/0000:00:01.0/"
		tree := treeOf(t, map[string]string{
			above + "config":                        c.config,
			above + "0000:3b:00.0/iommu_group/type": c.mode,
			"sys/bus/pci/devices/x":                 "",
		})
		_ = os.Symlink(tree.path(above, "0000:3b:00.0"), tree.path("sys/bus/pci/devices/0000:3b:00.0"))
		if got := reasons(tree.CheckRouting([]string{"0000:3b:00.0", "0000:3b:00.0"})); got != c.want {
			t.Errorf("mode %q gives %q, want %q", c.mode, got, c.want)
		}
	}
}

func TestPorts(t *testing.T) {
	now := treeOf(t, map[string]string{
		adaptersDir + "/active/ports/1/state":                           "4: ACTIVE\n",
		adaptersDir + "/down/ports/1/state":                             "1: DOWN\n",
		adaptersDir + "/down/device/infiniband_verbs/uverbs1/ibdev":     "down\n",
		"dev/infiniband/uverbs1":                                        "",
		adaptersDir + "/waiting/ports/1/state":                          "2: INIT\n",
		adaptersDir + "/withheld/ports/1/state":                         "4: ACTIVE\n",
		adaptersDir + "/withheld/device/infiniband_verbs/uverbs2/ibdev": "withheld\n",
	}).Ports()
	if got := fmt.Sprint(now); got != "map[active:1:ACTIVE down:1:DOWN waiting:1:INIT]" {
		t.Errorf("the ports are %s", got)
	}
	for _, c := range []struct {
		before Ports
		unused string
		want   string
	}{
		{now, "", "healthy ok"},
		{Ports{"down:1": "ACTIVE"}, "", "unhealthy port-down"},
		{Ports{"gone:1": "ACTIVE"}, "", "unhealthy port-down"},
		{Ports{"waiting:1": "ACTIVE"}, "", "unknown port-down"},
		{Ports{"down:1": "ACTIVE"}, "down:1", "unknown port-down"},
		{Ports{"down:1": "ACTIVE", "gone:1": "ACTIVE"}, "down:1", "unhealthy port-down"},
	} {
		whyUnused := func(port string) string {
			if port == c.unused {
				return "the job does not use it"
			}
			return ""
		}
		if got := reasons(now.CompareWith(c.before, whyUnused)); got != c.want {
			t.Errorf("since %v: %q, want %q", c.before, got, c.want)
		}
	}
}

func TestOOMKills(t *testing.T) {
	for _, files := range []map[string]string{
		{
			"proc/self/cgroup":                        "0::/slurm/job_7\n",
			"sys/fs/cgroup/slurm/job_7/memory.events": "oom 5\noom_kill 2\n",
		},
		{
			"proc/self/cgroup":                        "3:cpu:/\n2:memory:/docker/x\n",
			"sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 2\n",
		},
	} {
		if got := treeOf(t, files).OOMKills(); got != 2 {
			t.Errorf("%v counts %d", files, got)
		}
	}
}

func TestReportSumsUpItsChecks(t *testing.T) {
	for _, c := range []struct {
		check   string
		verdict probes.Verdict
		want    probes.Verdict
	}{
		{acsCheck, probes.Unknown, probes.Healthy},
		{UserCheck, probes.Unknown, probes.Unknown},
		{portCheck, probes.Unhealthy, probes.Unhealthy},
	} {
		healthy := []probes.Finding{newFinding("nvml", probes.Healthy, "ok", "")}
		report := Report{
			Report: gpu.Report{Findings: healthy, GPUs: []gpu.GPU{{Findings: healthy}}},
			Checks: []probes.Finding{newFinding(c.check, c.verdict, "reason", "message")},
		}
		report.SetVerdicts()
		if report.Verdict != c.want || report.Fault().Found() != (c.want == probes.Unhealthy) {
			t.Errorf("a check %q that is %s gives %s and %+v", c.check, c.verdict, report.Verdict, report.Fault())
		}
	}
}
