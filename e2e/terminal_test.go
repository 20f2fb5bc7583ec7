package e2e

import (
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// These are the bytes that a terminal gets for two keys.
const (
	keyCtrlC = "\x03"
	keyCtrlZ = "\x1a"
)

// terminal is a command that leads the session of a pseudo-terminal.
type terminal struct {
	*job
	master *os.File
}

// terminal starts an interactive bash, with job control.
func (h *home) terminal() terminal {
	term := h.withEnv("PS1=ready> ", "TERM=dumb").startOnTerminal("bash", "--norc", "-i")
	term.awaitOutput("ready> ")
	return term
}

// startOnTerminal starts a command on a new pseudo-terminal. All that the terminal shows goes to the job's stdout.
func (h *home) startOnTerminal(command ...string) terminal {
	master, slave, err := pty.Open()
	must(h.t, err)
	defer slave.Close()
	h.t.Cleanup(func() { master.Close() })
	must(h.t, pty.Setsize(master, &pty.Winsize{Rows: 24, Cols: 200}))
	j := h.command(command...)
	j.Stdin, j.Stdout, j.Stderr = slave, slave, slave
	j.SysProcAttr.Setctty = true
	j.start()
	go func() { _, _ = io.Copy(&j.stdout, master) }()
	return terminal{job: j, master: master}
}

// types sends keys to the terminal, as a user would type them.
func (t terminal) types(keys string) {
	_, err := t.master.WriteString(keys)
	must(t.t, err)
}

// close ends the interactive shell.
func (t terminal) close() {
	t.types("exit 0\n")
	t.wantExit(0)
}

// A job on a terminal sees the terminal's size, reads from it, and obeys Ctrl-Z, fg and Ctrl-C.
func TestTerminal(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	h.write("job.py", `
import os, signal, sys, stepwatch
stepwatch.beat()
def print_size(*_):
    os.write(1, b"columns %d\n" % os.get_terminal_size(1).columns)
signal.signal(signal.SIGWINCH, print_size)
print("pid", os.getpid(), "tty", sys.stdin.isatty(), sys.stdout.isatty(), sys.stderr.isatty())
print("bar 1\rbar 2")
print_size()
try:
    while True:
        print("heard", input().upper())
except KeyboardInterrupt:
    print("interrupted")
    sys.exit(1)
`)
	term := h.terminal()
	term.types("stepwatch --timeout 2 --startup-timeout 120 python job.py\n")
	pid := term.awaitPID(`pid (\d+) tty True True True\r\nbar 1\rbar 2\r\ncolumns 200\r\n`)

	must(t, pty.Setsize(term.master, &pty.Winsize{Rows: 24, Cols: 111}))
	term.awaitOutput(`columns 111`)

	// A job that waits for its user is not stalled.
	term.awaitOutput(`input-wait`)
	sleepSeconds(3)
	term.types("one\n")
	term.awaitOutput(`heard ONE`)

	// The time for which the job is suspended does not count towards the timeout.
	term.types(keyCtrlZ)
	term.awaitOutput(`(?s)Stopped.*ready> `)
	eventually(t, "the job to stop", func() bool { return processState(pid) == "T" })
	sleepSeconds(3)
	term.types("fg\n")
	eventually(t, "the job to go on", func() bool { return processState(pid) != "T" })
	term.types("two\n")
	term.awaitOutput(`heard TWO`)

	term.types(keyCtrlC)
	term.awaitOutput(`interrupted\r\nready> `)
	term.types("echo status $?\n")
	term.awaitOutput(`status 1\r`)
	term.close()
	h.wantRunSummary("1 attempts")
}

func TestCtrlCArrivesOnce(t *testing.T) {
	h := quickTest(t)
	h.write("count.py", countSignalsScript)
	term := h.terminal()
	term.types("stepwatch python count.py\n")
	term.awaitOutput(`listening`)
	term.types(keyCtrlC)
	term.awaitOutput(`got SIGINT`)
	h.finishCounting()
	term.awaitOutput(`signals: SIGINT\r\n`)
	term.close()
}

func TestCtrlCEndsALoop(t *testing.T) {
	t.Parallel()
	// The test presses Ctrl-C once the terminal shows the text in ready.
	for name, c := range map[string]struct{ args, ready string }{
		"the job dies of it": {
			args:  `sh -c 'echo round $0; exec sleep 600' $i`,
			ready: "round 1",
		},
		"in the backoff": {
			args:  `--backoff 1h sh -c 'stepwatch beat; echo round $0; exit 1' $i`,
			ready: "restart 1 of 3",
		},
		"in a group of its own": {
			args:  `python -c 'import os, sys; os.setpgid(0, 0); input("round " + sys.argv[1])' $i`,
			ready: "round 1",
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			term := h.terminal()
			term.types("for i in 1 2; do stepwatch " + c.args + "; done\n")
			term.awaitOutput(c.ready)
			h.awaitLaunch()
			term.types(keyCtrlC)
			term.awaitOutput(`(?s)round 1.*ready> `)
			term.types("echo status $? in round $i\n")
			term.awaitOutput(`status 130 in round 1\r`)
			term.close()
		})
	}
}

// ownGroupScript makes a process group, as timeout and many launchers do, and then talks to its user.
const ownGroupScript = `
import os, sys, stepwatch
os.setpgid(0, 0)
stepwatch.beat()
print("pid", os.getpid(), "attempt", os.environ["STEPWATCH_ATTEMPT"], flush=True)
try:
    while (line := input()) != "crash":
        print("heard", line.upper(), flush=True)
except KeyboardInterrupt:
    print("interrupted", flush=True)
sys.exit(1)
`

// sharedGroupScript is the same script, but it stays in the process group in which it starts.
var sharedGroupScript = strings.Replace(ownGroupScript, "os.setpgid(0, 0)", "", 1)

func TestJobInItsOwnGroupHasTheTerminal(t *testing.T) {
	t.Parallel()
	for name, command := range map[string]string{
		"alone":         "stepwatch python job.py",
		"in a pipeline": "stepwatch python job.py | (trap '' INT; cat)",
		"in a script":   "bash -c 'stepwatch python job.py; exit'",
		"behind kill 0": "stepwatch bash wrapper.sh",
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", ownGroupScript)
			h.write("plain.py", sharedGroupScript)
			h.write("wrapper.sh", `
				trap 'trap "" TERM; kill 0' EXIT
				python plain.py`)
			term := h.terminal()
			term.types(command + "\n")
			pid := term.awaitPID(`pid (\d+) attempt 1`)
			term.types("one\n")
			term.awaitOutput(`heard ONE`)

			term.types(keyCtrlZ)
			term.awaitOutput(`(?s)Stopped.*ready> `)
			eventually(t, "the job to stop", func() bool { return processState(pid) == "T" })
			term.types("set -b; bg\n") // The job reads from the terminal, and so stops again.
			term.awaitOutput(`(?s)Stopped.*Stopped`)
			term.types("fg\n")
			eventually(t, "the job to go on", func() bool { return processState(pid) == "S" })
			term.types("two\n")
			term.awaitOutput(`heard TWO`)

			term.types("crash\n")
			term.awaitOutput(`attempt 2`)
			term.types("three\n")
			term.awaitOutput(`heard THREE`)
			term.types(keyCtrlC)
			term.awaitOutput(`(?s)interrupted.*ready> `)
			term.close()
			h.wantRunSummary("2 attempts; crash [] restart")
		})
	}
}

// The job takes the terminal to read a line. A pager behind stepwatch must be able to read its key afterwards.
func TestPagerGetsTheTerminalBack(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", `
import os, time
os.setpgid(0, 0)
print(input("job asks\n"), flush=True)
while not os.path.exists("done"):
    time.sleep(0.05)
`)
	h.write("pager.sh", `
		read prompt
		echo $prompt
		read line
		echo pager shows $line
		read key </dev/tty
		echo pager got $key
		touch done`)
	term := h.terminal()
	term.types("stepwatch python job.py | sh pager.sh; echo status $?\n")
	term.awaitOutput("job asks")
	term.types("one\n")
	term.awaitOutput("pager shows one")
	term.types("two\n")
	term.awaitOutput(`(?s)pager got two.*status 0`)
	term.close()
}

// This is how "ssh -t" and "docker run -t" start a command. No shell could continue the job after Ctrl-Z, so
// Ctrl-Z must not stop the job.
func TestTerminalWithoutAShell(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{
		"in stepwatch's group": sharedGroupScript,
		"in its own":           ownGroupScript,
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			term := h.startOnTerminal("stepwatch", "python", "-c", script)
			term.awaitOutput(`attempt 1`)
			h.awaitLaunch()
			term.types("one\n")
			term.awaitOutput(`heard ONE`)
			term.types(keyCtrlZ)
			term.awaitOutput(`\^Z`)
			term.types("two\n")
			term.awaitOutput(`heard TWO`)
			term.types(keyCtrlC)
			term.wantExit(1)
			h.wantRunSummary("1 attempts")
		})
	}
}

func TestJobThatIgnoresCtrlZRunsOn(t *testing.T) {
	h := quickTest(t)
	term := h.terminal()
	term.types(`stepwatch sh -c 'trap "" TSTP; echo up $$; read line; echo heard $line'; echo status $?` + "\n")
	term.awaitOutput(`up \d`)
	eventually(t, "stepwatch to catch TSTP", func() bool {
		return slices.ContainsFunc(h.processes(), func(p proc.Process) bool {
			return p.Name == "stepwatch" && p.Catches(unix.SIGTSTP)
		})
	})
	term.types(keyCtrlZ)
	term.awaitOutput(`\^Z`)
	term.types("one\n")
	term.awaitOutput(`heard one\r\nstatus 0`)
	term.close()
}

func TestJobThatPromptsIsLeftToItsUser(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for name, command := range map[string][]string{
		"getpass": {"python", "-c", "import getpass; getpass.getpass('answer?')"},
		"getpass in a child": {"python", "-c", `
import os
os.system("python -c \"import getpass; getpass.getpass('answer?')\"")`},
		"poll": {"python", "-c", `
import select
print("answer?")
poller = select.poll()
poller.register(0, select.POLLIN)
poller.poll()`},
		"epoll": {"python", "-c", `
import select
print("answer?")
poller = select.epoll()
poller.register(0, select.EPOLLIN)
poller.poll()`},
		"read with a limit": {"bash", "-c", "read -t 600 -p answer? word"},
		"with piped input":  {"bash", "-c", "read -p answer? word </dev/tty"},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			command = splitArgs("stepwatch --timeout 2", command...)
			if name == "with piped input" {
				command = append([]string{"sh", "-c", `echo | "$@"`, "sh"}, command...)
			}
			term := h.startOnTerminal(command...)
			term.awaitOutput(`(?s)answer\?.*; waiting.*input-wait`)
			sleepSeconds(3)
			term.types("yes\n")
			term.wantExit(0)
			h.wantRunSummary("1 attempts")
		})
	}
}
