package heartbeat

import (
	"bytes"
	"context"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/launcher"

	"golang.org/x/sys/unix"
)

// Client is what is known of a process that has connected.
type Client struct {
	PID  int
	Rank int
	// Declared means that it gave its rank itself, which outranks its environment.
	Declared bool
	// Child means that it has only inherited its rank from another client, as a loader worker does.
	Child     bool
	Ancestors []int
	Phase     Phase
	// Saving means that it is writing a checkpoint.
	Saving bool
	// Ending is how it said it ended: "" if it did not, "bye", or "error" with the Error.
	Ending, Error string
	// Ended is when the client sent its Ending, or else when the client was closed.
	Ended time.Time
	// Closed means that its connection has closed and, if it has a shared page, that its process has exited.
	Closed bool
	// Farewell means that it promised an Ending, so a client that is closed without an Ending has died
	// suddenly.
	Farewell bool
}

// peer is one connection, and the page that may outlive it. The server's lock guards all but conn.
type peer struct {
	Client
	conn     *net.UnixConn
	place    launcher.RankInfo
	serial   int // in the order of connecting
	greeted  bool
	oneShot  bool // it speaks for a script that outlives it
	counters Counters
	seen     Counters // at the last poll
	stepped  bool     // it has sent a step line

	page *os.File
	// status holds the lines that were last read from the page, and statusHeader their length and checksum.
	status       []string
	statusHeader [textHeaderSize]byte
	// release is set once the connection has closed, and ends the wait for the process's exit. replaced
	// means that release was called because the process has handed over a newer page.
	release  context.CancelFunc
	replaced bool

	answersOnSocket, answersOnPage bool
	question                       int  // the number of the last question
	awaited                        bool // the answer to that question is not complete
	answer                         []byte
}

// serve follows a peer from its first line to its end.
func (s *Server) serve(p *peer) {
	defer guard.Run("reading a heartbeat", func() { s.drop(p) })
	guard.Run("reading a heartbeat", func() {
		s.readLines(p)
		s.keepUntilProcessExits(p)
	})
}

// readLines reads a connection to its end.
func (s *Server) readLines(p *peer) {
	var pending []byte
	overlong, reads := false, 0
	buffer, control := make([]byte, readSize), make([]byte, unix.CmsgSpace(4))
	for {
		n, controlSize, _, _, err := p.conn.ReadMsgUnix(buffer, control)
		if err != nil || n == 0 {
			return
		}
		if page := receivePage(control[:controlSize]); page != nil {
			s.mu.Lock()
			p.page, page = page, p.page
			s.mu.Unlock()
			page.Close()
		}
		for piece := range bytes.Lines(buffer[:n]) {
			if overlong = overlong || len(pending)+len(piece) > maxLine; !overlong {
				pending = append(pending, piece...)
			}
			if piece[len(piece)-1] != '\n' {
				break
			}
			line := strings.TrimRight(string(pending), "\r\n")
			if overlong {
				line = ""
			}
			if !s.handle(p, line) {
				return
			}
			pending, overlong = pending[:0], false
		}
		if reads++; reads > 4 { // a one-shot client is done by then
			time.Sleep(readPause)
		}
	}
}

// handle acts on a line, and reports whether the connection may stay.
func (s *Server) handle(p *peer, line string) bool {
	verb, arguments, _ := strings.Cut(line, " ")
	if !p.greeted && verb == "hello" && s.greet(p, strings.Fields(arguments)) {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !p.greeted || !s.apply(p, verb, arguments) {
		s.dropped++
	}
	return p.greeted
}

func (s *Server) greet(p *peer, fields []string) bool {
	if len(fields) == 0 || fields[0] != version {
		return false
	}
	_ = p.conn.SetReadDeadline(time.Time{})
	environ, ancestors := s.identify(p.PID) // can block, so outside the lock
	s.mu.Lock()
	defer s.mu.Unlock()
	p.greeted, p.place, p.Ancestors = true, launcher.RankInfoOf(environ), ancestors
	p.Rank, s.history.Generation = p.place.Rank, max(s.history.Generation, p.place.Generation)
	p.Child = slices.ContainsFunc(s.peers, func(other *peer) bool {
		return slices.Contains(ancestors, other.PID) && (other.place == p.place || other.Declared && other.Rank == p.Rank)
	})
	for _, field := range fields[1:] {
		switch key, value, _ := strings.Cut(field, "="); key {
		case "rank":
			s.apply(p, key, value)
		case "once":
			p.oneShot = true
		case "child": // it may be gone before its ancestors are read
			p.Child = true
		case "answers":
			p.answersOnSocket = true
		case "farewell":
			p.Farewell = true
		}
	}
	return true
}

// apply reports whether it understood a line.
func (s *Server) apply(p *peer, verb, arguments string) bool {
	switch verb {
	case "step":
		return s.step(p, strings.TrimSpace(arguments))
	case "count":
		name, text, _ := strings.Cut(arguments, " ")
		counter, known := counterNames[name]
		value, err := strconv.ParseInt(text, 10, 64)
		if !known || err != nil {
			return false
		}
		p.counters[counter] = value
	case "phase":
		phase, ok := parsePhase(arguments)
		if !ok {
			return false
		}
		// Connections are served at once, so a script's beats can overtake each other.
		if last := s.lasting[p.Rank]; p.oneShot && p.serial >= last.serial {
			p.Phase, s.lasting[p.Rank] = last.Phase, lastingPhase{phase, p.serial}
		}
		if p.Phase.Name != phase.Name {
			p.counters[Phases]++
		}
		p.Phase = phase
	case "rank":
		rank, err := strconv.ParseUint(arguments, 10, rankBits)
		if err != nil {
			return false
		}
		p.Rank, p.Declared, p.Child = int(rank), true, false
	case "page": // its descriptor has been taken already
	case "hooked":
		s.hooked = true
	case "bye", "error":
		p.Ending, p.Error, p.Ended = verb, printable(arguments, maxErrorSize), time.Now()
	case "ended":
		nanoseconds, err := strconv.ParseInt(arguments, 10, 64)
		if err != nil {
			return false
		}
		// A page is read only now and then, and the order of two failures matters. A clock that the job has
		// faked is not believed.
		if said := time.Unix(0, nanoseconds); said.Before(p.Ended) && p.Ended.Sub(said) < maxEndingAge {
			p.Ended = said
		}
	case "answers":
		p.answersOnPage = p.page != nil
	case "part", "done":
		p.collect(verb, arguments)
	default:
		return s.history.apply(verb, arguments)
	}
	return true
}

func (s *Server) step(p *peer, text string) bool {
	last, known := p.counters[Step], p.stepped
	if !known { // a script that connects for each beat counts on, or repeats itself, across connections
		last, known = s.steps[p.Rank]
	}
	step := last + 1
	if text != "" {
		var err error
		if step, err = strconv.ParseInt(text, 10, 64); err != nil {
			return false
		}
		if !known && !p.Farewell { // the Python client sends its count as a number too, and its origin by itself
			s.history.begin(Beats, step-1)
		}
	}
	if !known || step != last {
		p.counters[Beats]++
	}
	p.counters[Step], p.seen[Step], p.stepped, s.steps[p.Rank] = step, step, true, step
	return true
}
