package host

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stepwatch/probes"
)

func treeOf(t *testing.T, files map[string]string) Tree {
	tree := Tree(t.TempDir())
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

func TestLogLines(t *testing.T) {
	for record, want := range map[string]string{
		"4,1,1,-;NVRM: Xid (PCI:0001:3b:00): 79, pid='<unknown>', GPU has fallen off the bus.":               "0001:3b:00.0 79 0",
		"4,1,1,-;NVRM: Xid (0000:03:00): 48, An uncorrectable double bit error":                              "0000:03:00.0 48 0",
		"3,1,1,-;DMAR: [DMA Read NO_PASID] Request device [0x3b:00.0] fault addr 0xf000 [fault reason 0x06]": "0000:3b:00.0 0 0",
		"3,1,1,-;DMAR: [DMA Write] Request device [af:00.0] PASID ffffffff fault addr b0139000":              "0000:af:00.0 0 0",
		"3,1,1,-;nvidia 0000:41:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x001f address=0xb0139070]": "0000:41:00.0 0 0",
		"3,1,1,-;AMD-Vi: Event logged [IO_PAGE_FAULT device=0000:c1:00.0 domain=0x000d]\n SUBSYSTEM=pci":     "0000:c1:00.0 0 0",
		"3,1,1,-;Out of memory: Killed process 4411 (python) total-vm:1kB":                                   " 0 4411",
		"3,1,1,-;DMAR: [INTR-REMAP] Request device [f0:1f.0] fault index 0":                                  "",
		"12,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, from a program that writes to the log":                     "",
	} {
		log, got := treeOf(t, map[string]string{"dev/kmsg": record + "\n"}).OpenLog(true), ""
		for _, entry := range log.Read() {
			got += fmt.Sprintf("%s %d %d", entry.Bus, entry.Xid, entry.Killed)
		}
		if log.Close(); got != want {
			t.Errorf("%q gives %q, want %q", record, got, want)
		}
	}
	if log := treeOf(t, nil).OpenLog(false); log.Problem.Verdict != probes.Unknown || log.Read() != nil {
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
		tree := treeOf(t, map[string]string{above + "config": c.config, above + "0000:3b:00.0/iommu_group/type": c.mode, "sys/bus/pci/devices/x": ""})
		_ = os.Symlink(tree.path(above, "0000:3b:00.0"), tree.path("sys/bus/pci/devices/0000:3b:00.0"))
		if got := reasons(tree.Routing([]string{"0000:3b:00.0", "0000:3b:00.0"})); got != c.want {
			t.Errorf("mode %q gives %q, want %q", c.mode, got, c.want)
		}
	}
}

func TestPorts(t *testing.T) {
	now := treeOf(t, map[string]string{adapters + "/a/ports/1/state": "4: ACTIVE\n", adapters + "/b/ports/1/state": "1: DOWN\n"}).Ports()
	for _, c := range []struct {
		before Ports
		needed bool
		want   string
	}{
		{now, true, "healthy ok"},
		{Ports{"b:1": "ACTIVE"}, true, "unhealthy port-down"},
		{Ports{"c:1": "ACTIVE"}, true, "unhealthy port-down"},
		{Ports{"b:1": "ACTIVE"}, false, "unknown port-down"},
	} {
		if got := reasons(now.Since(c.before, c.needed)); got != c.want {
			t.Errorf("since %v: %q, want %q", c.before, got, c.want)
		}
	}
}

func TestOOMKills(t *testing.T) {
	for _, files := range []map[string]string{
		{"proc/self/cgroup": "0::/slurm/job_7\n", "sys/fs/cgroup/slurm/job_7/memory.events": "oom 5\noom_kill 2\n"},
		{"proc/self/cgroup": "3:cpu:/\n2:memory:/docker/x\n", "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 2\n"},
	} {
		if got := treeOf(t, files).OOMKills(); got != 2 {
			t.Errorf("%v counts %d", files, got)
		}
	}
}
