package proc

// This file lets a fork of the standby take the place of a command that has just started.
//
// The command starts as usual. If it is Python, its hook connects to us and waits, as a placeholder. We pass that
// connection to the standby, which forks a new keeper and, below that keeper, the process that takes over. We then kill
// the placeholder, and follow the new keeper. If anything fails before that kill, the placeholder simply runs on.

import (
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

const (
	// takeoverTimeout bounds the wait for the placeholder, and the wait for the new keeper.
	takeoverTimeout = 8 * time.Second
	// forkTimeout bounds the wait for the fork. The standby first checks thousands of files, perhaps on a file server.
	forkTimeout = 20 * time.Second
	// placeholderPollPeriod is how often the wait for the placeholder checks whether the command has exited.
	placeholderPollPeriod = 20 * time.Millisecond
	// A fork answers with readyPrefix and its pid, or with the reason why it cannot take over. It then waits for
	// proceedMessage. clients/python/_stepwatch_warm/spares.py has the same words.
	readyPrefix    = "ready "
	proceedMessage = "go"
	maxAnswerSize  = 4096
)

// Takeover has the addresses of the standby and of the placeholder. Its addresses are abstract, and lack the "@".
type Takeover struct {
	// Standby is the address at which the standby listens.
	Standby string
	// PlaceholderPrefix, followed by the pid of the command's parent, is the address that the command's hook calls.
	PlaceholderPrefix string
	// Attempt is the number of the attempt.
	Attempt int
}

// WhyCold returns the reason why no fork has taken over, or nil if one has. It applies only if Job.Takeover was set.
func (t *Tree) WhyCold() error { return t.whyCold }

// startWarm is requestStart for a job with a Takeover. It returns the events of the keeper that has the command.
func (t *Tree) startWarm(events *gob.Decoder) (*gob.Decoder, error) {
	address := &net.UnixAddr{Name: "@" + t.job.Takeover.PlaceholderPrefix + strconv.Itoa(t.keeper.PID), Net: "unix"}
	listener, err := net.ListenUnix("unix", address)
	if err != nil {
		t.whyCold = err
		return events, t.requestStart(events)
	}
	defer listener.Close()
	if err := t.requestStart(events); err != nil {
		return events, err
	}
	placeholder, err := t.acceptPlaceholder(listener)
	if err != nil {
		t.whyCold = err
		return events, nil
	}
	defer placeholder.Close()
	newEvents, err := t.replaceCommand(placeholder, events)
	if err != nil {
		t.whyCold = err
		return events, nil
	}
	return newEvents, nil
}

// acceptPlaceholder returns the connection of the command's hook.
func (t *Tree) acceptPlaceholder(listener *net.UnixListener) (*os.File, error) {
	for waited := time.Duration(0); waited < takeoverTimeout; waited += placeholderPollPeriod {
		_ = listener.SetDeadline(time.Now().Add(placeholderPollPeriod))
		conn, err := listener.AcceptUnix()
		if err == nil {
			pid, _ := Peer(conn)
			file, err := conn.File()
			conn.Close()
			if pid == t.command.PID {
				return file, err
			}
			file.Close()
		}
		if command, err := Find(t.command.PID); err != nil || command.Dead() {
			return nil, errors.New("the command ended before it started Python")
		}
	}
	return nil, fmt.Errorf("the command did not exec Python within %v", takeoverTimeout)
}

// replaceCommand makes a fork of the standby the tree's command, and returns the events of that fork's keeper.
func (t *Tree) replaceCommand(placeholder *os.File, oldEvents *gob.Decoder) (*gob.Decoder, error) {
	for _, p := range descendantsOf(t.keeper.PID) {
		if p.PID != t.command.PID && !p.Dead() {
			const format = "the command left %s running when it started Python; start that program outside stepwatch"
			return nil, fmt.Errorf(format, p.Name)
		}
	}
	keeperSocket, keeperEnd, err := socketPair()
	if err != nil {
		return nil, err
	}
	fork, pid, err := t.job.Takeover.requestFork(placeholder, keeperEnd)
	keeperEnd.Close()
	if err != nil {
		keeperSocket.Close()
		return nil, err
	}
	defer fork.Close()
	requests := gob.NewEncoder(keeperSocket)
	events := gob.NewDecoder(keeperSocket)
	var answer keeperEvent
	_ = keeperSocket.SetDeadline(time.Now().Add(takeoverTimeout))
	request := keeperRequest{ForkedCommand: pid, TempDir: t.job.TempDir}
	err = errors.Join(requests.Encode(request), events.Decode(&answer))
	_ = keeperSocket.SetDeadline(time.Time{})
	if err != nil || answer.Started == nil {
		keeperSocket.Close()
		return nil, errors.New("the standby cannot start a keeper")
	}

	t.endPlaceholder(oldEvents)
	t.command = *answer.Started
	t.inOwnGroup = t.command.Group == t.command.PID
	t.keeper = findChild(t.command.Parent)
	t.keeperSocket = keeperSocket
	t.keeperRequests = requests
	_, _ = fork.Write([]byte(proceedMessage)) // If the fork has died, the keeper reports that as the command's exit.
	return events, nil
}

// requestFork asks the standby for a fork, and returns the connection to the fork once the fork is ready.
func (t *Takeover) requestFork(placeholder, keeperEnd *os.File) (fork *net.UnixConn, pid int, err error) {
	program, err := os.Open(procfs.SelfExe)
	if err != nil {
		return nil, 0, err
	}
	defer program.Close()
	fork, err = DialOwnUser(t.Standby, forkTimeout)
	if err != nil {
		return nil, 0, errors.New("the standby has ended")
	}
	_ = fork.SetReadDeadline(time.Now().Add(forkTimeout))
	// The placeholder's connection was non-blocking for Go's sake, and the fork expects it to block.
	_ = unix.SetNonblock(int(placeholder.Fd()), false)
	rights := unix.UnixRights(int(placeholder.Fd()), int(keeperEnd.Fd()), int(program.Fd()))
	_, _, _ = fork.WriteMsgUnix([]byte(strconv.Itoa(t.Attempt)), rights, nil) // After an error there is no answer.
	answer := make([]byte, maxAnswerSize)
	size, err := fork.Read(answer)
	pidText, isReady := strings.CutPrefix(string(answer[:size]), readyPrefix)
	if isReady {
		pid, err = strconv.Atoi(pidText)
		return fork, pid, err
	}
	fork.Close()
	if err != nil {
		return nil, 0, errors.New("the standby has not answered")
	}
	return nil, 0, errors.New(string(answer[:size]))
}

// endPlaceholder kills the command that a fork has replaced, and waits until its keeper has exited.
func (t *Tree) endPlaceholder(events *gob.Decoder) {
	t.command.Signal(unix.SIGKILL)
	t.keeper.Signal(unix.SIGCONT)
	// A keeper that cannot send all its events assumes that we have died, and removes the attempt's folder.
	for {
		var event keeperEvent
		if events.Decode(&event) != nil || event.Empty {
			break
		}
	}
	t.keeperSocket.Close()
	go reap(t.keeper.PID, 0)
}
