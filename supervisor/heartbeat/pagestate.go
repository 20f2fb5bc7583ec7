package heartbeat

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
)

// These limits bound the rows of the tables on a page.
const (
	maxRequestThreads = 32
	maxFailures       = 8
	maxChildren       = 128
)

// tableReadAttempts is how often a table is read while the client is writing that table.
const tableReadAttempts = 8

// PageState is what a Python client has published on its page. Unlike an answer, it can be read while the GIL is held.
type PageState struct {
	// Requests and Failures are as in diagnose.PythonState.
	Requests map[int]diagnose.Requests
	Failures []diagnose.BackgroundFailure
	// Returns is as in diagnose.PythonState. It is usually known only if the client has just been asked a question.
	Returns *int64
	// AssumesHeldGIL means that Returns rests on the answering thread's failure to run since it was woken. The caller
	// must check that the thread still exists, and that nothing but the GIL is holding it up.
	AssumesHeldGIL bool
}

// PageStates returns, by pid, the state of each live client that has published any.
func (s *Server) PageStates() map[int]PageState {
	s.mu.Lock()
	defer s.mu.Unlock()
	states := map[int]PageState{}
	for _, c := range s.clients {
		if c.page == nil || !c.info.PromisedExitReport {
			continue
		}
		state := PageState{Requests: readRequests(c.page), Failures: c.readFailures()}
		if c.answersOnPage && c.info.ExitReport == "" {
			state.Returns, state.AssumesHeldGIL = c.returns.observe(readReturnProbe(c.page))
		}
		if state.Requests != nil || state.Failures != nil || state.Returns != nil {
			states[c.info.PID] = state
		}
	}
	return states
}

// readTable returns the last maxRows rows of the table between two offsets of a page. It skips a row that has too few
// cells. A row may have more cells, which a newer client may add.
func readTable(page *os.File, start, end int64, maxRows, minCells int) [][]string {
	for range tableReadAttempts {
		text, isWhole := readText(page, start, end)
		if !isWhole {
			continue
		}
		var rows [][]string
		for line := range strings.SplitSeq(string(text), "\n") {
			if cells := strings.Split(line, "\t"); len(cells) >= minCells {
				rows = append(rows, cells)
			}
		}
		return lastN(rows, maxRows)
	}
	return nil
}

func lastN[T any](all []T, n int) []T {
	return all[max(len(all)-n, 0):]
}

func readRequests(page *os.File) map[int]diagnose.Requests {
	rows := readTable(page, requestsOffset, failuresOffset, maxRequestThreads, 4)
	if len(rows) == 0 {
		return nil
	}
	requestsByThread := map[int]diagnose.Requests{}
	for _, cells := range rows {
		requestsByThread[int(numberOrZero(cells[0]))] = diagnose.Requests{
			Succeeded:   numberOrZero(cells[1]),
			Failed:      numberOrZero(cells[2]),
			LastFailure: printable(cells[3], maxLabelSize),
		}
	}
	return requestsByThread
}

// readFailures returns the failures that a client has listed, and those of the children that it has not waited for.
func (c *clientState) readFailures() []diagnose.BackgroundFailure {
	var failures []diagnose.BackgroundFailure
	for _, cells := range readTable(c.page, failuresOffset, childrenOffset, maxFailures, 5) {
		failures = append(failures, diagnose.BackgroundFailure{
			Time:     time.Unix(0, numberOrZero(cells[0])),
			Subject:  printable(cells[1], maxLabelSize),
			Error:    printable(cells[2], maxErrorSize),
			Location: printable(cells[3], maxLabelSize),
			Status:   describeReturnCode(int(numberOrZero(cells[4]))),
		})
	}
	failures = append(failures, c.failedZombies()...)
	slices.SortStableFunc(failures, func(a, b diagnose.BackgroundFailure) int { return a.Time.Compare(b.Time) })
	return lastN(failures, maxFailures)
}

// describeReturnCode describes a child's end from Python's return code, in which a signal is negative. It returns ""
// for 0.
func describeReturnCode(code int) string {
	if code == 0 {
		return ""
	}
	return diagnose.DescribeExit(max(code, 0), syscall.Signal(max(-code, 0)))
}

// failedZombies returns the failures of the listed children that have ended, and that the client has not waited for.
// The time of such a failure is when this method first saw that failure.
func (c *clientState) failedZombies() []diagnose.BackgroundFailure {
	var failures []diagnose.BackgroundFailure
	zombieSince := map[int]time.Time{}
	for _, cells := range readTable(c.page, childrenOffset, childrenEnd, maxChildren, 2) {
		child, err := proc.Find(int(numberOrZero(cells[0])))
		if err != nil || child.Parent != c.info.PID || !child.Dead() || child.Status == 0 {
			continue
		}
		since, wasSeen := c.zombieSince[child.PID]
		if !wasSeen {
			since = time.Now()
		}
		zombieSince[child.PID] = since
		failures = append(failures, diagnose.BackgroundFailure{
			Time:    since,
			Subject: fmt.Sprintf("child %d (%s)", child.PID, printable(cells[1], maxLabelSize)),
			Status:  diagnose.DescribeExit(child.Status.ExitStatus(), max(child.Status.Signal(), 0)),
		})
	}
	c.zombieSince = zombieSince
	return failures
}
