package heartbeat

import (
	"bytes"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A connection gets at most readSize bytes read in each readInterval, so a flood of lines costs little CPU time.
const (
	readSize     = 32 << 10
	readInterval = 5 * time.Millisecond
	// unthrottledReads is the number of first reads after which there is no pause. A one-shot client needs no more.
	unthrottledReads = 4
)

// descriptorSize is the size of a file descriptor in a control message.
const descriptorSize = 4

// readLines reads a connection until the connection ends, or until its first line turns out to be no valid "hello".
func (s *Server) readLines(c *clientState) {
	var line lineBuffer
	data := make([]byte, readSize)
	control := make([]byte, unix.CmsgSpace(descriptorSize))
	for reads := 1; ; reads++ {
		dataSize, controlSize, _, _, err := c.conn.ReadMsgUnix(data, control)
		if err != nil || dataSize == 0 {
			return
		}
		if page := receivePage(control[:controlSize]); page != nil {
			s.setPage(c, page)
		}
		for piece := range bytes.Lines(data[:dataSize]) {
			text, isComplete := line.add(piece)
			if isComplete && !s.handleLine(c, text) {
				return
			}
		}
		if reads > unthrottledReads {
			time.Sleep(readInterval)
		}
	}
}

// setPage gives a client a shared page, and closes any page that the client had before.
func (s *Server) setPage(c *clientState, page *os.File) {
	s.mu.Lock()
	previous := c.page
	c.page = page
	s.mu.Unlock()
	previous.Close() // Closing a nil file does nothing.
}

// lineBuffer puts a line together from the pieces in which the line arrives. It holds at most maxLineSize bytes.
type lineBuffer struct {
	text      []byte
	isTooLong bool
}

// add appends a piece, which may hold a newline only as its last byte. Such a newline completes the line, and add then
// returns the line without its ending. A line that is too long is returned as "", which is not a valid line.
func (b *lineBuffer) add(piece []byte) (line string, isComplete bool) {
	if len(b.text)+len(piece) > maxLineSize {
		b.isTooLong = true
	}
	if !b.isTooLong {
		b.text = append(b.text, piece...)
	}
	if piece[len(piece)-1] != '\n' {
		return "", false
	}
	if !b.isTooLong {
		line = strings.TrimRight(string(b.text), "\r\n")
	}
	*b = lineBuffer{text: b.text[:0]}
	return line, true
}
