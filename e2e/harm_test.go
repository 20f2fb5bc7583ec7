package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// The programs in testdata/harm are healthy, and each has a trait that the Python hook or a look could upset.
// A look is stepwatch's reading of a job's stacks and state, and "stepwatch dump" forces one.

// copyHarmProgram copies a program from testdata/harm into the home, and returns the path of the copy.
func (h *home) copyHarmProgram(name string) string {
	h.t.Helper()
	text, err := os.ReadFile("testdata/harm/" + name)
	must(h.t, err)
	return h.write(name, string(text))
}

// dumpThenFinish waits for a job to print "ready", and runs "stepwatch dump" a number of times. It then lets the job
// end, and returns the job's last line.
func (h *home) dumpThenFinish(j *job, dumps int) string {
	h.t.Helper()
	j.awaitOutput("ready\n")
	h.awaitLaunch()
	for range dumps {
		h.run(0, "dump")
	}
	h.write("done", "")
	return j.wantExit(0).awaitOutput(`finished.*`)
}

// In some Pythons, listing the threads' frames from inside deadlocks with the garbage collector. The stacks of an
// unreadable process come from the hook, which has to do just that.
func TestLooksDoNotDeadlockWithTheCollector(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, version := range []string{"3.10", "3.11", "3.12", "Debian's"} {
		for _, access := range []string{"readable", "unreadable"} {
			t.Run(version+"/"+access, func(t *testing.T) {
				h := quickTest(t)
				python := "/usr/bin/python3" // Debian's 3.11 has the deadlock, which later releases of 3.11 have fixed.
				if version != "Debian's" {
					python = h.python(version)
				}
				j := h.start(needProgram(t, python), h.copyHarmProgram("collecting.py"), access)
				j.awaitOutput("ready\n")
				h.awaitLaunch()
				eventually(t, "a Python stack", func() bool {
					return strings.Contains(h.run(0, "dump", "--all").stdout.String(), "collecting.py:")
				})
				equal(t, "the last line", h.dumpThenFinish(j, 3), "finished with the collector on")
			})
		}
	}
}

func TestSignalsReachAProgramUnderGevent(t *testing.T) {
	h := quickTest(t)
	j := h.start("python", h.copyHarmProgram("green_threads.py"))
	equal(t, "the last line", h.dumpThenFinish(j, 2), "finished with 0 blocked and ['TERM']")
}

func TestSignalHandlersExceptionIsNotSwallowed(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"3.9", "3.14"} {
		t.Run(version, func(t *testing.T) {
			h := quickTest(t)
			h.run(0, "--max-restarts", "0", h.python(version), h.copyHarmProgram("alarms.py"))
		})
	}
}

// Each program closes all its descriptors and opens sockets under the same numbers. Its last line shows that no
// client has read from those sockets or written to them.
func TestJobMayReuseEveryDescriptor(t *testing.T) {
	t.Parallel()
	wantLastStep := func(h *home) {
		h.t.Helper()
		equal(h.t, "the last step", *h.latestRun().Attempts[0].LastStep, 77)
	}
	t.Run("Python", func(t *testing.T) {
		h := quickTest(t)
		j := h.start("python", "-W", "error::DeprecationWarning", h.copyHarmProgram("reusing_descriptors.py"))
		equal(t, "the last line", h.dumpThenFinish(j, 2), "finished with {b'bbaa'}")
		wantLastStep(h)
	})
	// With a file size limit of 0, the C client cannot make its shared page, and sends its steps through the socket.
	for name, fileSizeLimit := range map[string]string{"C": "unlimited", "C without a page": "0"} {
		t.Run(name, func(t *testing.T) {
			skipIfShort(t)
			h := quickTest(t)
			program := h.compile("gcc", "job", "-I../clients/c", "testdata/harm/reusing_descriptors.c")
			j := h.start("sh", "-c", `(ulimit -f $1; exec "$0") | cat`, program, fileSizeLimit)
			equal(t, "the last line", h.dumpThenFinish(j, 2), "finished with -1 -1")
			wantLastStep(h)
		})
	}
}

// A process that replaces itself has not died, although its client is gone without a notice of its exit.
func TestExecIsNoDeath(t *testing.T) {
	h := quickTest(t)
	incident := h.runUntilStall("", "python", "-c", `
import os, sys, stepwatch
with stepwatch.phase("before the exec", timeout=0):
    stepwatch.beat(1)
    os.execv(sys.executable, ["python", "-c", "import stepwatch, time; stepwatch.beat(2); time.sleep(600)"])`)
	equal(t, "the step and the cause", fmt.Sprint(*incident.Step, " ", incident.Cause), "2 rank-stuck")
}

func TestLooksCutNoSystemCallShort(t *testing.T) {
	t.Parallel()
	// The number is the time in seconds for which the program computes between two calls.
	for _, arguments := range []string{"urandom 0", "getrandom 0", "sendfile 0.05", "socket 0.05"} {
		t.Run(arguments, func(t *testing.T) {
			h := slowTest(t)
			call, computeSeconds, _ := strings.Cut(arguments, " ")
			j := h.start("python", h.copyHarmProgram("large_transfers.py"), call, computeSeconds)
			equal(t, "the last line", h.dumpThenFinish(j, 12), "finished with 0 short")
		})
	}
}
