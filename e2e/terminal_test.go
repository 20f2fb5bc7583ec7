package e2e

import (
	"io"
	"os"
	"testing"

	"github.com/creack/pty"
)

// terminal is an interactive bash, with job control, on a pseudo-terminal.
type terminal struct {
	*job
	master *os.File
}

func (h *home) terminal() terminal {
	master, slave, err := pty.Open()
	must(h.t, err)
	defer slave.Close()
	h.t.Cleanup(func() { master.Close() })
	must(h.t, pty.Setsize(master, &pty.Winsize{Rows: 24, Cols: 200}))
	j := h.with("PS1=ready> ", "TERM=dumb").command("bash", "--norc", "-i")
	j.Stdin, j.Stdout, j.Stderr, j.SysProcAttr.Setctty = slave, slave, slave, true
	j.start()
	go func() { _, _ = io.Copy(&j.stdout, master) }()
	j.await("ready> ")
	return terminal{j, master}
}

func (t terminal) types(keys string) {
	_, err := t.master.WriteString(keys)
	must(t.t, err)
}

func (t terminal) close() {
	t.types("exit 0\n")
	t.exits(0)
}

func TestTerminal(t *testing.T) {
	h := light(t)
	h.write("job.py", `
import os, signal, sys, stepwatch
stepwatch.beat()
def size(*_): os.write(1, b"columns %d\n" % os.get_terminal_size(1).columns)
signal.signal(signal.SIGWINCH, size)
print("pid", os.getpid(), "tty", sys.stdin.isatty(), sys.stdout.isatty(), sys.stderr.isatty())
print("bar 1\rbar 2")
size()
try:
    while True: print("heard", input().upper())
except KeyboardInterrupt:
    print("interrupted")
    sys.exit(1)
`)
	term := h.terminal()
	term.types("stepwatch --timeout 2 --startup-timeout 120 python job.py\n")
	pid := term.awaitPID(`pid (\d+) tty True True True\r\nbar 1\rbar 2\r\ncolumns 200\r\n`)

	must(t, pty.Setsize(term.master, &pty.Winsize{Rows: 24, Cols: 111}))
	term.await(`columns 111`)

	// A job that waits for its user is not stalled.
	term.await(`input-wait`)
	outlast(3)
	term.types("one\n")
	term.await(`heard ONE`)

	term.types("\x1a")
	term.await(`(?s)Stopped.*ready> `)
	eventually(t, "the job to stop", func() bool { return state(pid) == "T" })
	outlast(3)
	term.types("fg\n")
	eventually(t, "the job to go on", func() bool { return state(pid) != "T" })
	term.types("two\n")
	term.await(`heard TWO`)

	term.types("\x03")
	term.await(`interrupted\r\nready> `)
	term.types("echo status $?\n")
	term.await(`status 1\r`)
	term.close()
	h.wantHistory("1 attempts")
}

func TestCtrlCArrivesOnce(t *testing.T) {
	h := light(t)
	h.write("count.py", countSignals)
	term := h.terminal()
	term.types("stepwatch python count.py\n")
	term.await(`listening`)
	term.types("\x03")
	term.await(`got SIGINT`)
	h.finishCounting()
	term.await(`signals: SIGINT\r\n`)
	term.close()
}
