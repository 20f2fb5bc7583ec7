// Package control lets `stepwatch dump` and `stepwatch restart` reach a running supervisor, over a
// socket in the attempt's private folder. A connection carries one line, and one JSON answer.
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

// Command is what a user wants.
type Command string

// The commands.
const (
	Dump    Command = "dump"
	Restart Command = "restart"
)

const (
	timeout         = time.Minute
	restorePatience = 3 * time.Second
	retryPause      = 100 * time.Millisecond
)

type answer struct {
	Error    string           `json:"error,omitempty"`
	Incident *record.Incident `json:"incident,omitempty"`
}

// Serve answers commands with handle, one at a time, until the listener is closed.
func Serve(listener net.Listener, handle func(Command) (*record.Incident, error)) {
	guard.AcceptAll(listener, func(conn net.Conn) { serveOne(conn, handle) })
}

func serveOne(conn net.Conn, handle func(Command) (*record.Incident, error)) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	line, err := bufio.NewReader(io.LimitReader(conn, 256)).ReadString('\n')
	if err != nil {
		return
	}
	var a answer
	bug := guard.Catch("answering a command", func() { a.Incident, err = handle(Command(strings.TrimSpace(line))) })
	err = cmp.Or(bug, err)
	if err != nil {
		a.Error = err.Error()
	}
	_ = conn.SetDeadline(time.Now().Add(timeout))
	_ = json.NewEncoder(conn).Encode(a)
}

// dial gives the supervisor time to restore a socket that has just been removed.
func dial(path string) (net.Conn, error) {
	deadline := time.Now().Add(restorePatience)
	for {
		conn, err := net.DialTimeout("unix", path, timeout)
		if !errors.Is(err, fs.ErrNotExist) || time.Now().After(deadline) {
			return conn, err
		}
		time.Sleep(retryPause)
	}
}

// Send gives a command to the supervisor of a run.
func Send(run *record.Run, command Command) (*record.Incident, error) {
	if run.ExitCode != nil {
		return nil, fmt.Errorf("cannot %s the run in %s: it has ended", command, run.Dir)
	}
	var path string
	for _, attempt := range run.Attempts {
		path = attempt.Control
	}
	conn, err := dial(path)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the run in %s: it is between attempts, was killed, or this is not its node, %s", run.Dir, run.Host)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	var a answer
	if _, err = fmt.Fprintln(conn, command); err == nil {
		err = json.NewDecoder(conn).Decode(&a)
	}
	if err == nil && a.Error != "" {
		err = errors.New(a.Error)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot %s the run in %s: %w", command, run.Dir, err)
	}
	return a.Incident, nil
}
