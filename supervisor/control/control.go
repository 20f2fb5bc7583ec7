// Package control lets "stepwatch dump" and "stepwatch restart" reach a running supervisor, over a Unix socket in the
// attempt's private folder. The supervisor calls Serve, and the user's command calls Send. On another
// node than the supervisor's, that command calls Relay (relay.go).
//
// A connection carries one line with the Command, and then one response in JSON.
package control

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strings"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/record"
)

// Command is what the user asks of the supervisor.
type Command string

// The commands.
const (
	Dump    Command = "dump"    // Return a snapshot of the job, and leave the job running.
	Restart Command = "restart" // End the attempt, and start the next one.
)

const (
	maxCommandLength = 256
	// commandTimeout is how long a client may take to send its command. Other clients have to wait meanwhile.
	commandTimeout = time.Second
	// responseTimeout is how long a client waits for the response, and how long the supervisor tries to send it.
	responseTimeout = time.Minute
	// missingSocketTimeout is how long a client waits for the supervisor to restore a socket that has been removed.
	missingSocketTimeout = 3 * time.Second
	redialInterval       = 100 * time.Millisecond
)

// response is the supervisor's answer to a command.
type response struct {
	// Error says why the command has failed. Error is empty on success.
	Error string `json:"error,omitempty"`
	// Incident is the snapshot that Dump asks for.
	Incident *record.Incident `json:"incident,omitempty"`
}

// Serve calls handle for one command at a time, until the listener is closed.
func Serve(listener net.Listener, handle func(Command) (*record.Incident, error)) {
	guard.AcceptAll(listener, func(conn net.Conn) { serveConnection(conn, handle) })
}

func serveConnection(conn net.Conn, handle func(Command) (*record.Incident, error)) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(commandTimeout))
	line, err := bufio.NewReader(io.LimitReader(conn, maxCommandLength)).ReadString('\n')
	if err != nil {
		return
	}
	var result response
	panicked := guard.Catch("answering a command", func() {
		result.Incident, err = handle(Command(strings.TrimSpace(line)))
	})
	if err := cmp.Or(panicked, err); err != nil {
		result.Error = err.Error()
	}
	_ = conn.SetDeadline(time.Now().Add(responseTimeout))
	_ = json.NewEncoder(conn).Encode(result)
}

// ErrUnreachable means that no supervisor listens on this node at the socket of a run.
var ErrUnreachable = errors.New("its stepwatch does not answer")

// Send gives a command to the supervisor of a run, and returns the incident with which the supervisor answers, if any.
// Its errors call the run "it", so the caller must name the run.
func Send(run *record.Run, command Command) (*record.Incident, error) {
	if run.ExitCode != nil {
		return nil, errors.New("it has ended; stepwatch report tells what happened")
	}
	return sendTo(socketOf(run), command)
}

// socketOf returns the socket of the run's last attempt, or "" before the first attempt.
func socketOf(run *record.Run) string {
	if count := len(run.Attempts); count > 0 {
		return run.Attempts[count-1].Control
	}
	return ""
}

func sendTo(socketPath string, command Command) (*record.Incident, error) {
	conn, err := dial(socketPath)
	if err != nil {
		return nil, fmt.Errorf("%w: it is between two attempts, or was killed; see stepwatch status", ErrUnreachable)
	}
	defer conn.Close()
	return exchange(conn, command)
}

// dial connects to a socket. If the socket has just been removed, dial gives the supervisor time to restore it.
func dial(socketPath string) (net.Conn, error) {
	deadline := time.Now().Add(missingSocketTimeout)
	for {
		conn, err := net.DialTimeout("unix", socketPath, responseTimeout)
		if !errors.Is(err, fs.ErrNotExist) || time.Now().After(deadline) {
			return conn, err
		}
		time.Sleep(redialInterval)
	}
}

// exchange sends a command and reads the response.
func exchange(conn net.Conn, command Command) (*record.Incident, error) {
	_ = conn.SetDeadline(time.Now().Add(responseTimeout))
	if _, err := fmt.Fprintln(conn, command); err != nil {
		return nil, err
	}
	var result response
	if err := json.NewDecoder(conn).Decode(&result); err != nil {
		return nil, fmt.Errorf("its stepwatch has not answered (%w); see stepwatch status", err)
	}
	if result.Error != "" {
		return nil, errors.New(result.Error)
	}
	return result.Incident, nil
}
