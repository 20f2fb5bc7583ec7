package proc

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"time"
)

func TestShellHelperGetsItsInput(t *testing.T) {
	helper := Helper{
		Shell: `echo "$1 $B"; cat`,
		Args:  []string{"a"},
		Env:   []string{"B=b"},
		Stdin: strings.NewReader("c"),
	}
	output, err := helper.Run(t.Context())
	must(t, err)
	expect(t, "output", string(output), "a b\nc")
}

func TestShellHelperEndsAsItsShellDoes(t *testing.T) {
	_, err := Helper{Shell: `printf 'first\nsecond\n' >&2; exit 4`}.Run(t.Context())
	expect(t, "exit code", HelperExitCode(err), 4)
	expect(t, "message", err.Error(), "exit status 4: first")

	_, err = Helper{Shell: "kill -TERM $$"}.Run(t.Context())
	expect(t, "died of TERM", HelperDiedOfTERM(err), true)
}

// cancelOnWrite cancels a context as soon as a helper prints something.
type cancelOnWrite context.CancelFunc

func (cancel cancelOnWrite) Write(p []byte) (int, error) {
	cancel()
	return len(p), nil
}

func TestCancelledHelperLeavesNoProcess(t *testing.T) {
	// Every process of the helper holds the pipe open, so a hangup shows that all are dead.
	readEnd, writeEnd, err := os.Pipe()
	must(t, err)
	defer readEnd.Close()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	helper := Helper{Shell: "sleep 60 & echo; wait", Files: []*os.File{writeEnd}, Stdout: cancelOnWrite(cancel)}
	_, err = helper.Run(ctx)
	writeEnd.Close()
	expect(t, "cancelled", errors.Is(err, context.Canceled), true)
	must(t, readEnd.SetReadDeadline(time.Now().Add(testTimeout)))
	_, err = readEnd.Read(make([]byte, 1))
	expect(t, "end of the pipe", err, io.EOF)
}
