package heartbeat

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"stepwatch/launcher"
)

// maxExitReportAge bounds the time by which an "ended" line may move a client's exit into the past.
const maxExitReportAge = 5 * time.Second

// oneShotPhase is a phase that a one-shot client has set for its rank.
type oneShotPhase struct {
	phase Phase
	// serial is the serial of the client that has set the phase.
	serial int
}

// handleLine acts on a line from a client's connection, and reports whether the connection may stay open.
func (s *Server) handleLine(c *clientState, line string) bool {
	verb, arguments, _ := strings.Cut(line, " ")
	// Only the calling goroutine writes saidHello, so it may read that field without the lock.
	if !c.saidHello && verb == "hello" && s.handleHello(c, strings.Fields(arguments)) {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !c.saidHello || !s.applyLine(c, line) {
		s.droppedCount++
	}
	return c.saidHello
}

// handleHello takes the protocol's version and the options from a "hello" line, and finds the client's rank. It
// reports whether the Server speaks that version.
func (s *Server) handleHello(c *clientState, fields []string) bool {
	if len(fields) == 0 || fields[0] != protocolVersion {
		return false
	}
	_ = c.conn.SetReadDeadline(time.Time{})
	identity := s.identify(c.info.PID) // This call can block, so the lock is not held yet.

	s.mu.Lock()
	defer s.mu.Unlock()
	c.saidHello = true
	c.environRank = launcher.RankInfoOf(identity.Environ)
	c.info.Rank = c.environRank.Rank
	c.info.InnerPID = identity.InnerPID
	c.info.Args = identity.Args
	c.info.Ancestors = identity.Ancestors
	c.info.ConnectedAt = time.Now()
	c.info.RankInherited = slices.ContainsFunc(s.clients, c.inheritsRankFrom)
	if c.environRank.Generation > s.history.Generation {
		s.history.Generation = c.environRank.Generation
		s.history.originsAreOfOldRanks = true
		// Each new rank's first step then sets the origin, and steps without a number begin at 1.
		clear(s.lastStepByRank)
	}
	for _, option := range fields[1:] {
		c.applyHelloOption(option)
	}
	return true
}

// inheritsRankFrom reports whether another client is an ancestor of c, and has the rank that c's environment names.
func (c *clientState) inheritsRankFrom(other *clientState) bool {
	hasSameRank := other.environRank == c.environRank || other.info.RankDeclared && other.info.Rank == c.info.Rank
	return hasSameRank && slices.Contains(c.info.Ancestors, other.info.PID)
}

// applyHelloOption applies one option of a "hello" line. It ignores an unknown option, which a newer client may send.
func (c *clientState) applyHelloOption(option string) {
	name, value, _ := strings.Cut(option, "=")
	switch name {
	case "rank":
		c.applyRank(value)
	case "once":
		c.oneShot = true
	case "child": // A forked child says so itself, because it may exit before its ancestors have been read.
		c.info.RankInherited = true
	case "answers":
		c.answersOnSocket = true
	case "farewell":
		c.info.PromisedExitReport = true
	}
}

// applyLine applies a line that has come after "hello", on the connection or on the page. Like the methods that it
// calls, applyLine reports whether the line was valid. The caller must hold s.mu.
func (s *Server) applyLine(c *clientState, line string) bool {
	verb, arguments, _ := strings.Cut(line, " ")
	switch verb {
	case "step":
		return s.applyStep(c, strings.TrimSpace(arguments))
	case "count":
		return c.applyCount(arguments)
	case "phase":
		return s.applyPhase(c, arguments)
	case "rank":
		return c.applyRank(arguments)
	case "ended":
		return c.applyExitTime(arguments)
	case "bye", "error":
		c.info.ExitReport = verb
		c.info.Error = printable(arguments, maxErrorSize)
		c.info.EndedAt = time.Now()
	case "thread":
		c.info.SteppingThread = int(numberOrZero(arguments))
	case "raised":
		c.info.ErrorLocation = printable(arguments, maxLabelSize)
	case "page": // readLines has already taken the descriptor that comes with this line.
	case "hooked":
		s.hooked = true
	case "answers":
		c.answersOnPage = c.page != nil
	case "part", "done":
		c.applyAnswerLine(verb, arguments)
	default:
		if verb == "saved-after" {
			s.history.FinishedSaves++
		}
		if isKnown, isValid := c.info.applySavingLine(verb, arguments); isKnown {
			return isValid
		}
		return s.history.applyLine(verb, arguments)
	}
	return true
}

// applyStep applies a "step" line. Without a number, the step number goes up by one.
func (s *Server) applyStep(c *clientState, number string) bool {
	previous := c.counters[Step]
	hasPrevious := c.sentStepLine
	if !hasPrevious {
		// A script connects anew for each beat, so its previous step has come on another connection.
		previous, hasPrevious = s.lastStepByRank[c.info.Rank]
	}
	step := previous + 1
	if number != "" {
		var err error
		step, err = strconv.ParseInt(number, 10, 64)
		if err != nil {
			return false
		}
		// A rank's first number implies its origin. That does not hold for the Python client, which is known by its
		// "farewell": it sends a number even if the job has given none, and it sends an "origin" line itself.
		if !hasPrevious && !c.info.PromisedExitReport {
			s.history.noteOrigin(Beats, step-1)
		}
	}
	if !hasPrevious || step != previous {
		c.counters[Beats]++
	}
	c.counters[Step] = step
	c.polledCounters[Step] = step // Only the change of Beats counts, so that a repeated number is no progress.
	c.sentStepLine = true
	s.lastStepByRank[c.info.Rank] = step
	return true
}

// applyCount applies a "count" line, which holds a counter's name and value.
func (c *clientState) applyCount(arguments string) bool {
	name, number, _ := strings.Cut(arguments, " ")
	counter, known := counterNamed(name)
	value, err := strconv.ParseInt(number, 10, 64)
	if !known || err != nil {
		return false
	}
	c.counters[counter] = value
	return true
}

// applyPhase applies a "phase" line. A change of the phase's name counts as progress.
func (s *Server) applyPhase(c *clientState, arguments string) bool {
	phase, valid := parsePhase(arguments)
	if !valid {
		return false
	}
	previous := c.info.Phase
	// Connections are served concurrently, so a script's beats can overtake each other. The later connection wins.
	current := s.oneShotPhaseByRank[c.info.Rank]
	if c.oneShot && c.serial >= current.serial {
		previous = current.phase
		s.oneShotPhaseByRank[c.info.Rank] = oneShotPhase{phase: phase, serial: c.serial}
	}
	if phase.Name != previous.Name {
		c.counters[Phases]++
	}
	c.info.Phase = phase
	return true
}

// applyRank applies the rank that a client has sent.
func (c *clientState) applyRank(number string) bool {
	rank, err := strconv.ParseUint(number, 10, rankBits)
	if err != nil {
		return false
	}
	c.info.Rank = int(rank)
	c.info.RankDeclared = true
	c.info.RankInherited = false
	return true
}

// applyExitTime applies an "ended" line, which says when the client wrote its "bye" or "error". A page is read only
// now and then, and the order of two failures decides which rank is the culprit. A time that is not in the recent past
// is ignored, because the job may have faked its clock.
func (c *clientState) applyExitTime(number string) bool {
	nanoseconds, err := strconv.ParseInt(number, 10, 64)
	if err != nil {
		return false
	}
	reported := time.Unix(0, nanoseconds)
	if reported.Before(c.info.EndedAt) && c.info.EndedAt.Sub(reported) < maxExitReportAge {
		c.info.EndedAt = reported
	}
	return true
}
