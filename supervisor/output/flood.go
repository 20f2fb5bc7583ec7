package output

import (
	"time"

	"stepwatch/internal/secret"
)

// This file keeps a flood of output from being slowed down. Beyond a certain rate, lines are not read as they pass. The
// latest lines are held back, and are read whenever someone asks for progress or errors. So a job's last lines
// are always read, however much the job has printed before them.

const (
	// floodThreshold is how many bytes a second are read as they pass.
	floodThreshold = 1 << 20
	// backlogBytes is how much of the end of a flood is held back at least.
	backlogBytes = 128 << 10
)

// floodMeter counts the bytes of output in each second.
type floodMeter struct {
	secondStart time.Time
	bytes       int
}

func (m *floodMeter) add(size int, now time.Time) (flooded bool) {
	if now.Sub(m.secondStart) > time.Second {
		*m = floodMeter{secondStart: now}
	}
	m.bytes += size
	return m.bytes > floodThreshold
}

// backlog holds unread output in two halves, so that the older half can be dropped without moving the newer one.
type backlog struct {
	older []byte
	newer []byte
	// time is when the last of the output came.
	time time.Time
}

// holdBack adds a chunk to the backlog.
func (s *splitter) holdBack(chunk []byte, now time.Time) {
	b := &s.backlog
	b.time = now
	for len(chunk) > 0 {
		if len(b.newer) == backlogBytes {
			s.skip(b.older, now)
			b.older, b.newer = b.newer, b.older[:0]
		}
		room := min(len(chunk), backlogBytes-len(b.newer))
		b.newer = append(b.newer, chunk[:room]...)
		chunk = chunk[room:]
	}
}

// skip passes over output that will never be searched for errors or for known lines.
func (s *splitter) skip(output []byte, now time.Time) {
	switch {
	case s.watcher.hasUserPatterns:
		s.split(output, floodLine, now)
	case len(output) > 0:
		s.startNextPiece(lastBytes(output, secret.SliceMargin))
	}
}

func (s *splitter) readBacklog() {
	b := &s.backlog
	if len(b.newer) > 0 {
		s.split(b.older, completeLine, b.time)
		s.split(b.newer, completeLine, b.time)
		*b = backlog{older: b.older[:0], newer: b.newer[:0]}
	}
}
