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

// Log reads the kernel's log. No call blocks.
type Log struct {
	fd int
	// Problem says why it cannot be read. It is then always empty.
	Problem *probes.Finding
	parser  parser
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
			if entry, ok := l.parser.parse(text); ok {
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
