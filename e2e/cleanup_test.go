package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// Many wrapper scripts clean up with "kill 0", which signals their whole process group. These tests check that
// stepwatch tells such a clean-up from a user's request to end the run.

// failsOnceScript makes a step. In the first attempt only, it then runs its argument as Python code.
const failsOnceScript = `
import os, signal, sys, time, stepwatch
stepwatch.beat()
print("attempt", os.environ["STEPWATCH_ATTEMPT"], flush=True)
if os.environ["STEPWATCH_ATTEMPT"] == "1":
    exec(sys.argv[1])
`

const wrapperThatKillsItsGroup = `
trap 'kill 0' EXIT
sleep 600 &
python job.py "$1"
`

func TestWrapperThatKillsItsGroupIsRestarted(t *testing.T) {
	t.Parallel()
	const hang = "time.sleep(600)"
	for name, c := range map[string]struct {
		wrapper, fault string
		exitCode       int
	}{
		"after a hang":       {wrapper: wrapperThatKillsItsGroup, fault: hang, exitCode: 143},
		"after an exception": {wrapper: wrapperThatKillsItsGroup, fault: "1 / 0", exitCode: 143},
		"after a KILL": {
			wrapper:  wrapperThatKillsItsGroup,
			fault:    "os.kill(os.getpid(), signal.SIGKILL)",
			exitCode: 143,
		},
		"with INT": {
			wrapper: `
				trap 'kill -INT 0; exit' TERM
				python job.py "$1"`,
			fault:    hang,
			exitCode: 0,
		},
		"by the group's id": {
			wrapper: `
				trap 'trap "" TERM; kill -- -$(cut -d" " -f5 /proc/$$/stat)' EXIT
				python job.py "$1"`,
			fault:    "exit(3)",
			exitCode: 0,
		},
		"with os.killpg": {
			wrapper: `exec python -c "
import os, signal, subprocess, sys
subprocess.run([sys.executable, 'job.py', sys.argv[1]])
os.killpg(0, signal.SIGTERM)" "$1"`,
			fault:    "1 / 0",
			exitCode: 143,
		},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "after an exception" {
				skipIfShort(t)
			}
			h := quickTest(t)
			h.write("job.py", failsOnceScript)
			h.write("wrapper.sh", c.wrapper)
			// stepwatch cannot see "kill 0" in a sourced script, so the job shares stepwatch's process group.
			h.run(c.exitCode, splitArgs(shortTimeoutFlags, "bash", "-c", ". ./wrapper.sh", "bash", c.fault)...)
			matches(t, h.runSummary(), `^2 attempts; [^;]* restart$`)
		})
	}
}

// Here stepwatch can read the wrapper, so it starts the job in a separate process group.
func TestWrapperThatKillsItsGroupSparesOurCaller(t *testing.T) {
	t.Parallel()
	for _, trap := range []string{
		"'kill 0' EXIT",
		"'kill -9 0' EXIT",
		"'env kill -s TERM 0' EXIT",
		"'kill 0' EXIT INT TERM",
	} {
		t.Run(trap, func(t *testing.T) {
			if trap != "'kill 0' EXIT" {
				skipIfShort(t)
			}
			h := quickTest(t)
			h.write("job.py", failsOnceScript)
			h.write("wrapper.sh", strings.Replace(wrapperThatKillsItsGroup, "'kill 0' EXIT", trap, 1))
			j := h.shell(0, `
				ulimit -c 0
				stepwatch bash wrapper.sh '1 / 0' | cat
				echo the script goes on`)
			equal(t, "the output", j.stdout.String(), "attempt 1\nattempt 2\nthe script goes on\n")
		})
	}
}

// The wrapper dies of its own TERM, which hides the exit code of its child. The dump makes stepwatch notice the
// child in time to ask the kernel for that code.
func TestExitCodeBehindATrapIsRead(t *testing.T) {
	h := quickTest(t)
	need(t, kernelTellsExitStatuses(t), "Linux 6.15")
	h.write("wrapper.sh", `
		trap 'kill 0' EXIT
		sh -c '
			stepwatch beat
			[ $STEPWATCH_ATTEMPT = 2 ] && exit
			until [ -e dumped ]; do sleep 0.05; done
			exit 3'`)
	j := h.start("--timeout", "600", "bash", "wrapper.sh")
	h.awaitInEventLog("first-step")
	h.run(0, "dump")
	h.write("dumped", "")
	j.wantExit(143)
	h.wantRunSummary("2 attempts; crash [] restart")
	matches(t, h.onlyIncident().Summary, "exit code 3")
}

// kernelTellsExitStatuses reports whether a pidfd gives the exit status of a process that is not the caller's child.
func kernelTellsExitStatuses(t *testing.T) bool {
	var system unix.Utsname
	must(t, unix.Uname(&system))
	var major, minor int
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	must(t, err)
	return major > 6 || major == 6 && minor >= 15
}

// While stepwatch ends a stalled job, it gets one TERM from the wrapper's clean-up and then one from the user.
func TestRealTERMDuringOurKillEndsTheRun(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for name, send := range map[string]func(*job, syscall.Signal){
		"to stepwatch": (*job).signal,
		"to the group": (*job).signalGroup,
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", failsOnceScript)
			h.write("wrapper.sh", `
				clean_up() {
					trap "" TERM
					kill 0
					echo cleaning up
					until [ -e done ]; do sleep 0.05; done
				}
				trap clean_up EXIT
				python job.py 'time.sleep(600)'`)
			j := h.start(splitArgs(shortTimeoutFlags+" --kill-after 600", "bash", "-c", ". ./wrapper.sh")...)
			j.awaitOutput("cleaning up")
			// The kernel would merge the test's TERM with the wrapper's, if the wrapper's were still pending.
			eventually(t, "the wrapper's TERM to arrive", func() bool {
				status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", j.Process.Pid))
				return strings.Contains(string(status), "ShdPnd:\t0000000000000000")
			})
			send(j, unix.SIGTERM)
			h.awaitInEventLog("received SIGTERM")
			h.write("done", "")
			j.wantExit(124)
			h.wantRunSummary("1 attempts; rank-stuck [0] stop")
		})
	}
}

// The job has a separate process group because of its "kill 0", so it misses a signal to stepwatch's group.
// stepwatch must pass that signal on.
func TestTERMForOurGroupReachesAWrappersChildren(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", countSignalsScript)
	h.write("wrapper.sh", `
		trap 'kill 0' EXIT
		trap : TERM
		python job.py`)
	j := h.start("bash", "wrapper.sh")
	j.awaitOutput("listening")
	h.awaitLaunch()
	j.signalGroup(unix.SIGTERM)
	j.awaitOutput("got SIGTERM")
	h.finishCounting()
	equal(t, "the signals", j.awaitOutput(`signals: (.*)`), "SIGTERM")
	j.wantExit(7)
	h.wantRunSummary("1 attempts")
}

func TestTERMForTheWrapperAloneIsNoCrash(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", failsOnceScript)
	h.write("wrapper.sh", "echo wrapper $$"+wrapperThatKillsItsGroup)
	j := h.start("bash", "wrapper.sh", "time.sleep(600)")
	j.awaitOutput("attempt 1")
	must(t, unix.Kill(j.awaitPID(`wrapper (\d+)`), unix.SIGTERM))
	j.wantExit(143)
	h.wantRunSummary("1 attempts")
}

// RETURNN sends INT to its process group when its time is nearly up, so that the worker above it resubmits the job.
func TestJobsINTForItsGroupReachesOurCaller(t *testing.T) {
	t.Parallel()
	for name, command := range map[string]string{"alone": "python job.py", "behind a trap": "bash wrapper.sh"} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", failsOnceScript)
			h.write("wrapper.sh", wrapperThatKillsItsGroup)
			// The sender dies of its own signal, so stepwatch must have seen it before to know it for the job's.
			h.withEnv("FAULT=" + awaitSupervisor + "os.killpg(0, signal.SIGINT)\nwhile True: time.sleep(0.05)")
			j := h.shell(0, `
				trap 'echo caller got INT' INT
				stepwatch `+command+` "$FAULT"
				true`)
			equal(t, "the output", j.stdout.String(), "attempt 1\ncaller got INT\n")
			h.wantRunSummary("1 attempts")
		})
	}
}
