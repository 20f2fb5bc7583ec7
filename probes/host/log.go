package host

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"stepwatch/probes"
)

// LogCheck is the Check of a finding about the kernel's log.
const LogCheck = "kernel"

// Entry is a line of the kernel's log that tells of an Xid, a fault of the IOMMU, or an OOM kill.
type Entry struct {
	Text string
	// Bus is the address of the device, in the form of gpu.GPU.Bus.
	Bus string
	// Xid is 0 for a fault of the IOMMU.
	Xid int
	// Killed is the pid that was killed for lack of memory.
	Killed int
}

const address = `(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([0-9a-f]{2})`

var (
	xidLine = probes.Lazy(`NVRM: Xid \((?:PCI:)?` + address + `(?:\.\d)?\): (\d+)`)
	// iommuLines are Intel's, and AMD's without and with a driver for the device.
	iommuLines = []probes.Pattern{
		probes.Lazy(`DMAR: \[DMA [^]]*\] Request device \[(?:0x)?` + address + `\.\d\].* fault addr`),
		probes.Lazy(`IO_PAGE_FAULT device=` + address),
		probes.Lazy(address + `\.\d: AMD-Vi: Event logged \[IO_PAGE_FAULT`),
	}
	oomLine = probes.Lazy(`[Oo]ut of memory.*: Killed process (\d+) `)
)

// parse reads the text of one line.
func parse(text string) (Entry, bool) {
	bus := func(m []string) string {
		domain, _ := strconv.ParseUint(m[1], 16, 32) // a line leaves out domain 0
		return fmt.Sprintf("%04x:%s:%s.0", domain, m[2], m[3])
	}
	if m := xidLine().FindStringSubmatch(text); m != nil {
		code, _ := strconv.Atoi(m[4])
		return Entry{Text: text, Bus: bus(m), Xid: code}, code != 0
	}
	for _, pattern := range iommuLines {
		if m := pattern().FindStringSubmatch(text); m != nil {
			return Entry{Text: text, Bus: bus(m)}, true
		}
	}
	if m := oomLine().FindStringSubmatch(text); m != nil {
		pid, _ := strconv.Atoi(m[1])
		return Entry{Text: text, Killed: pid}, true
	}
	return Entry{}, false
}

// IOMMUFault is the finding for a GPU whose transfer the IOMMU has refused.
func (e Entry) IOMMUFault() probes.Finding {
	return finding(LogCheck, probes.Unhealthy, "iommu-fault", "the IOMMU blocks its transfers: %s", e.Text)
}

// Log reads the kernel's log. No call blocks.
type Log struct {
	fd int
	// Problem says why it cannot be read. It is then always empty.
	Problem *probes.Finding
}

// OpenLog opens the log at its end, or with history at its oldest line.
func (t Tree) OpenLog(history bool) *Log {
	fd, err := unix.Open(t.path("dev/kmsg"), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return &Log{fd: -1, Problem: new(finding(LogCheck, probes.Unknown, "unreadable",
			"cannot read the kernel's log (%v), so faults of the IOMMU go unseen; see kernel.dmesg_restrict", err))}
	}
	if !history {
		_, _ = unix.Seek(fd, 0, io.SeekEnd)
	}
	return &Log{fd: fd}
}

// Read returns the entries since the last call.
func (l *Log) Read() (entries []Entry) {
	const most = 1 << 16 // a storm of faults may never end
	record := make([]byte, 8192)
	for range most {
		n, err := unix.Read(l.fd, record)
		if errors.Is(err, unix.EPIPE) { // some were overwritten, and the next is the oldest that is left
			continue
		}
		if n <= 0 {
			break
		}
		for line := range strings.Lines(string(record[:n])) {
			// A record is "PRIORITY,NUMBER,TIME,FLAGS;TEXT". Priorities from 8 up were not written by the kernel.
			head, text, _ := strings.Cut(strings.TrimSpace(line), ";")
			if len(head) < 2 || head[0] > '7' || head[1] != ',' {
				continue
			}
			if entry, ok := parse(text); ok {
				entries = append(entries, entry)
			}
		}
	}
	return entries
}

// Close frees the log.
func (l *Log) Close() {
	_ = unix.Close(l.fd)
	l.fd = -1
}
