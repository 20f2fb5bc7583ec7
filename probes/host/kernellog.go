package host

import (
	"errors"
	"io"
	"strings"

	"golang.org/x/sys/unix"

	"stepwatch/probes"
)

// LogCheck is the Check of a finding about the kernel's log.
const LogCheck = "kernel"

const (
	// maxRecordsPerRead bounds one call of Read, because a storm of faults may never end.
	maxRecordsPerRead = 1 << 16
	maxRecordSize     = 8192
)

// KernelLog reads the kernel's log. None of its methods blocks.
type KernelLog struct {
	// Problem says why the log cannot be read, or is nil. A log with a Problem has no entries.
	Problem *probes.Finding
	fd      int
	parser  logParser
}

// OpenKernelLog opens the kernel's log. Reading begins at the oldest line if fromOldest is set, and otherwise with the
// next line that the kernel writes.
func (r Root) OpenKernelLog(fromOldest bool) *KernelLog {
	fd, err := unix.Open(r.path("dev/kmsg"), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		problem := newFinding(LogCheck, probes.Unknown, "unreadable",
			"cannot read the kernel's log (%v), so faults of the IOMMU go unseen; see kernel.dmesg_restrict", err)
		return &KernelLog{fd: -1, Problem: &problem}
	}
	if !fromOldest {
		_, _ = unix.Seek(fd, 0, io.SeekEnd)
	}
	return &KernelLog{fd: fd}
}

// Read returns the entries since the last call.
func (l *KernelLog) Read() (entries []LogEntry) {
	record := make([]byte, maxRecordSize)
	for range maxRecordsPerRead {
		size, err := unix.Read(l.fd, record)
		if errors.Is(err, unix.EPIPE) { // Records were overwritten. The next read gives the oldest that is left.
			continue
		}
		if size <= 0 {
			break
		}
		for line := range strings.Lines(string(record[:size])) {
			text, fromKernel := kernelMessage(line)
			if !fromKernel {
				continue
			}
			if entry, ok := l.parser.parse(text); ok {
				entries = append(entries, entry)
			}
		}
	}
	return entries
}

// kernelMessage returns the text of a record, which has the form "PRIORITY,NUMBER,TIME,FLAGS;TEXT". A record with a
// priority from 8 up was written by a program, and not by the kernel.
func kernelMessage(record string) (text string, fromKernel bool) {
	header, text, _ := strings.Cut(strings.TrimSpace(record), ";")
	return text, len(header) >= 2 && header[0] <= '7' && header[1] == ','
}

// Close closes the log, which has no more entries afterwards.
func (l *KernelLog) Close() {
	_ = unix.Close(l.fd)
	l.fd = -1
}
