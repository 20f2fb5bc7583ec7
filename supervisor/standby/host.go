// Package standby keeps a node's standby for --warm-restart: a Python process that has imported the job's libraries,
// and from which later attempts are forked. The standby's own code is in clients/python/_stepwatch_warm.
//
// One process on each node is the Host, which starts the standby and says whether an attempt may use it. Every
// stepwatch of the job on that node reaches the Host through a Client, so all of them share one standby. Begin with
// host.go.
package standby

import (
	"context"
	"fmt"
	"net"
	"net/rpc"
	"slices"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
)

const (
	// maxFailedStarts is how many warm attempts in a row may fail before their first step. The Host then gives up.
	maxFailedStarts = 3
	// submissionWait is how long the Host waits for the submissions of the node's other stepwatches.
	submissionWait = 500 * time.Millisecond
	// closeTimeout bounds the wait for a killed standby, which may be stuck in a file system.
	closeTimeout = 2 * time.Second
)

// Submission has the recordings from which a standby can be prepared for one command.
type Submission struct {
	// Command identifies the command line.
	Command    string    `json:"-"`
	CommandPID int       `json:"command_pid"`
	Processes  []Process `json:"processes"`
	// Python and Environ are the interpreter and the variables with which the command was started.
	Python  string   `json:"-"`
	Environ []string `json:"-"`
}

// Process is one Python process of a Submission.
type Process struct {
	PID       int    `json:"pid"`
	Stepped   bool   `json:"stepped"`
	Recording []byte `json:"recording"`
	// RSS is the process's resident memory in bytes, or 0 if the process has ended.
	RSS uint64 `json:"-"`
}

// Stage says how far the preparation of a standby has come.
type Stage int

// The stages.
const (
	Absent Stage = iota
	Preparing
	Ready
)

// State describes the node's standby.
type State struct {
	Stage Stage
	// WhyAbsent is empty until there has been a submission.
	WhyAbsent string
	// Summary says what a ready standby has imported, and Notes say what it has left out.
	Summary string
	Notes   []string
	// Warning is set if a ready standby has left out so much that the user should know.
	Warning string
}

// HookFolder makes a folder with the hook that lasts until remove is first called. It returns the entries for
// PYTHONPATH.
type HookFolder func() (pythonPath []string, remove func(), err error)

// Host owns the standby of one job on this node. It is safe for concurrent use.
type Host struct {
	listener   net.Listener
	hookFolder HookFolder
	// running counts the goroutines that own a standby.
	running sync.WaitGroup

	mu sync.Mutex // guards the fields below
	// current is the standby that is being prepared or is ready, or nil.
	current   *standby
	whyAbsent string
	// unconfirmedAttempt is a warm attempt that has yet to make a step.
	unconfirmedAttempt int
	// warmCommands counts the commands of that attempt that were admitted on this node.
	warmCommands int
	// failedStarts counts the warm attempts in a row that have made no step.
	failedStarts int
	closed       bool
}

// standby is one preparation of a standby. Host.mu guards its fields.
type standby struct {
	// attempt is the attempt whose recordings are used.
	attempt     int
	submissions []Submission
	// hasBegun means that the submissions have been handed over, so a further submission needs a new standby.
	hasBegun bool
	// isOutdated means that a command could not use the standby, so the next submission replaces the standby.
	isOutdated bool
	// address is where the standby listens. It is empty until the standby is ready.
	address string
	summary string
	warning string
	notes   []string
	cancel  context.CancelFunc
}

// Listen becomes the Host at an abstract address. It fails if another process is the Host there.
func Listen(address string, hookFolder HookFolder) (*Host, error) {
	listener, err := net.Listen("unix", "@"+address)
	if err != nil {
		return nil, err
	}
	h := &Host{listener: listener, hookFolder: hookFolder}
	server := rpc.NewServer()
	if err := server.RegisterName(serviceName, &hostService{h}); err != nil {
		return nil, err
	}
	guard.Go("hosting the standby", func() {
		guard.AcceptAll(listener, func(conn net.Conn) {
			if _, isOwnUser := proc.Peer(conn.(*net.UnixConn)); !isOwnUser {
				conn.Close()
				return
			}
			guard.Go("answering for the standby", func() { server.ServeConn(conn) })
		})
	})
	return h, nil
}

// Close ends the standby. The attempts that were forked from the standby go on.
func (h *Host) Close() {
	h.listener.Close()
	h.mu.Lock()
	h.closed = true
	h.discard("stepwatch is exiting")
	h.mu.Unlock()
	guard.WithTimeout(closeTimeout, false, func() bool {
		h.running.Wait()
		return true
	})
}

// admit returns the standby's address if a command may start warm in this attempt, or else the reason why it may not.
func (h *Host) admit(attempt int, command string) (address, whyCold string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.warmCommands > 0 && h.unconfirmedAttempt != attempt {
		h.warmCommands = 0
		h.failedStarts++
		h.discard(fmt.Sprintf("attempt %d started warm, and ended before its first step", h.unconfirmedAttempt))
	}
	isForCommand := func(submission Submission) bool { return submission.Command == command }
	switch {
	case h.current == nil && h.whyAbsent == "":
		return "", "no attempt has made a step on this node, so there is no standby yet"
	case h.current == nil:
		return "", h.whyAbsent
	case h.current.address == "":
		return "", "the standby is not ready yet"
	case !slices.ContainsFunc(h.current.submissions, isForCommand):
		h.current.isOutdated = true
		return "", "the standby was prepared for another command"
	}
	h.unconfirmedAttempt = attempt
	h.warmCommands++
	return h.current.address, ""
}

// startedCold takes back an admission.
func (h *Host) startedCold(attempt int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.unconfirmedAttempt == attempt && h.warmCommands > 0 {
		h.warmCommands--
	}
	if h.current != nil {
		h.current.isOutdated = true
	}
}

// stepped confirms that a warm attempt works.
func (h *Host) stepped(attempt int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.unconfirmedAttempt == attempt && h.warmCommands > 0 {
		h.warmCommands = 0
		h.failedStarts = 0
	}
}

// submit takes the recordings of a command that has started cold.
func (h *Host) submit(attempt int, submission Submission) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.closed:
		return
	case h.failedStarts >= maxFailedStarts:
		h.whyAbsent = fmt.Sprintf("%d warm attempts in a row have ended before their first step", maxFailedStarts)
		return
	}
	var submissions []Submission
	switch current := h.current; {
	case current == nil:
	case current.attempt != attempt && !current.isOutdated:
		return // This attempt started cold only because the standby of an earlier attempt was still being prepared.
	case current.attempt == attempt && !current.hasBegun:
		current.submissions = append(current.submissions, submission)
		return
	case current.attempt == attempt: // This stepwatch is late, so the standby is prepared again for all of them.
		submissions = current.submissions
	}
	h.discard("")
	ctx, cancel := context.WithCancel(context.Background())
	next := &standby{attempt: attempt, submissions: append(slices.Clip(submissions), submission), cancel: cancel}
	h.current = next
	h.running.Go(func() {
		whyAbsent := "the standby has met an internal error"
		guard.Run("keeping the standby", func() { whyAbsent = h.runStandby(ctx, next).Error() })
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.current == next {
			h.discard(whyAbsent)
		}
	})
}

func (h *Host) cannotSubmit(reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.current == nil {
		h.whyAbsent = reason
	}
}

// discardAsOutdated ends a ready standby. It keeps a standby that is still being prepared, which no attempt has used.
func (h *Host) discardAsOutdated(reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.current != nil && h.current.address != "" {
		h.discard(reason)
	}
}

// discard ends the current standby, if there is one. The caller must hold h.mu.
func (h *Host) discard(reason string) {
	if h.current != nil {
		h.current.cancel()
	}
	h.current = nil
	h.whyAbsent = reason
}

func (h *Host) state() State {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.current == nil:
		return State{Stage: Absent, WhyAbsent: h.whyAbsent}
	case h.current.address == "":
		return State{Stage: Preparing}
	}
	return State{Stage: Ready, Summary: h.current.summary, Notes: h.current.notes, Warning: h.current.warning}
}
