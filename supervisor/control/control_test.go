package control

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/record"
)

func runWithSocket(path string) *record.Run {
	attempts := []record.Attempt{{Control: "the socket of an old attempt"}, {Control: path}}
	return &record.Run{Dir: "/r", Host: "a", Attempts: attempts}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("the error is %v, want %q", err, text)
	}
}

func TestCommandsReachTheLatestAttempt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", path)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go Serve(listener, func(command Command) (*record.Incident, error) {
		switch command {
		case Dump:
			return &record.Incident{Attempt: 2}, nil
		case Restart:
			return nil, errors.New("it is being ended")
		default:
			panic("a bug in the handler")
		}
	})

	run := runWithSocket(path)
	_, err = Send(run, Restart)
	wantError(t, err, "it is being ended")
	_, err = Send(run, "surprise")
	wantError(t, err, "a bug in the handler")
	if incident, err := Send(run, Dump); err != nil || incident.Attempt != 2 {
		t.Errorf("the dump is %+v, with %v", incident, err)
	}

	run.ExitCode = new(0)
	_, err = Send(run, Dump)
	wantError(t, err, "it has ended")
}

func TestSendWaitsForAMissingSocket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		_, err := Send(runWithSocket(filepath.Join(t.TempDir(), "s")), Dump)
		if !errors.Is(err, ErrUnreachable) {
			t.Errorf("the error is %v", err)
		}
		if waited := time.Since(start); waited < missingSocketTimeout || waited > 2*missingSocketTimeout {
			t.Errorf("Send has waited for %v", waited)
		}
	})
}

func TestUnfinishedCommandsAreDropped(t *testing.T) {
	for _, input := range []string{"", "restart", strings.Repeat(" ", maxCommandLength) + "restart\n"} {
		synctest.Test(t, func(t *testing.T) {
			client, server := net.Pipe()
			go fmt.Fprint(client, input)
			start := time.Now()
			serveConnection(server, func(Command) (*record.Incident, error) {
				t.Errorf("%q is taken for a command", input)
				return nil, nil
			})
			if waited := time.Since(start); waited > commandTimeout {
				t.Errorf("%q has blocked the server for %v", input, waited)
			}
		})
	}
}
