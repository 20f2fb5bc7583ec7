// Package control lets `stepwatch dump` and `stepwatch restart` reach a running supervisor, over a
// socket in the attempt's private folder. A connection carries one line, and one JSON answer.
package control

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"stepwatch/supervisor/record"
)

// Command is what a user wants.
type Command string

// The commands.
const (
	Dump    Command = "dump"
	Restart Command = "restart"
)

const timeout = time.Minute

type answer struct {
	Error    string           `json:"error,omitempty"`
	Incident *record.Incident `json:"incident,omitempty"`
}

// Serve answers commands with handle, one at a time, until the result is closed.
func Serve(path string, handle func(Command) (*record.Incident, error)) (io.Closer, error) {
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, fmt.Errorf("cannot open the control socket: %w", err)
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_ = conn.SetDeadline(time.Now().Add(time.Second))
			if line, err := bufio.NewReader(io.LimitReader(conn, 256)).ReadString('\n'); err == nil {
				var a answer
				if a.Incident, err = handle(Command(strings.TrimSpace(line))); err != nil {
					a.Error = err.Error()
				}
				_ = conn.SetDeadline(time.Now().Add(timeout))
				_ = json.NewEncoder(conn).Encode(a)
			}
			conn.Close()
		}
	}()
	return listener, nil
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
	conn, err := net.DialTimeout("unix", path, timeout)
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
