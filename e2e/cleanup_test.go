package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// failsOnce steps, and then runs its argument in the first attempt only.
const failsOnce = `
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
		code           int
	}{
		"after a hang":       {wrapperThatKillsItsGroup, hang, 143},
		"after an exception": {wrapperThatKillsItsGroup, "1 / 0", 143},
		"after a KILL":       {wrapperThatKillsItsGroup, "os.kill(os.getpid(), signal.SIGKILL)", 143},
		"with INT":           {`trap 'kill -INT 0; exit' TERM; python job.py "$1"`, hang, 0},
		"by the group's id":  {`trap 'trap "" TERM; kill -- -$(cut -d" " -f5 /proc/$$/stat)' EXIT; python job.py "$1"`, "exit(3)", 0},
		"with os.killpg": {`exec python -c "
import os, signal, subprocess, sys
subprocess.run([sys.executable, 'job.py', sys.argv[1]])
os.killpg(0, signal.SIGTERM)" "$1"`, "1 / 0", 143},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", failsOnce)
			h.write("wrapper.sh", c.wrapper)
			// The script is out of our sight, so the job stays in our process group.
			h.run(c.code, splitArgs(shortTimeoutFlags, "bash", "-c", ". ./wrapper.sh", "bash", c.fault)...)
			matches(t, h.runSummary(), `^2 attempts; [^;]* restart$`)
		})
	}
}

func TestWrapperThatKillsItsGroupSparesOurCaller(t *testing.T) {
	t.Parallel()
	for _, trap := range []string{"'kill 0' EXIT", "'kill -9 0' EXIT", "'env kill -s TERM 0' EXIT", "'kill 0' EXIT INT TERM"} {
		t.Run(trap, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", failsOnce)
			h.write("wrapper.sh", strings.Replace(wrapperThatKillsItsGroup, "'kill 0' EXIT", trap, 1))
			j := h.shell(0, `ulimit -c 0; stepwatch bash wrapper.sh '1 / 0' | cat; echo the script goes on`)
			equal(t, "the output", j.stdout.String(), "attempt 1\nattempt 2\nthe script goes on\n")
		})
	}
}

func TestExitCodeBehindATrapIsRead(t *testing.T) {
	h := quickTest(t)
	need(t, kernelTellsExitStatuses(t), "Linux 6.15")
	h.write("wrapper.sh", `
		trap 'kill 0' EXIT
		sh -c 'stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ] && exit; until [ -e looked ]; do sleep 0.05; done; exit 3'`)
	j := h.start(splitArgs("--timeout 600", "bash", "wrapper.sh")...)
	eventually(t, "the step", func() bool { return strings.Contains(h.read(".local/state/stepwatch/latest"), "first-step") })
	h.run(0, "dump")
	h.write("looked", "")
	j.wantExit(143)
	h.wantRunSummary("2 attempts; crash [] restart")
	matches(t, h.onlyIncident().Summary, "exit code 3")
}

func kernelTellsExitStatuses(t *testing.T) bool {
	var system unix.Utsname
	must(t, unix.Uname(&system))
	var major, minor int
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	must(t, err)
	return major > 6 || major == 6 && minor >= 15
}

func TestRealTERMDuringOurKillEndsTheRun(t *testing.T) {
	t.Parallel()
	for name, send := range map[string]func(*job, syscall.Signal){"to us": (*job).signal, "to the group": (*job).signalGroup} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", failsOnce)
			h.write("wrapper.sh", `
				trap 'trap "" TERM; kill 0; echo cleaning up; until [ -e done ]; do sleep 0.05; done' EXIT
				python job.py 'time.sleep(600)'`)
			j := h.start(splitArgs(shortTimeoutFlags+" --kill-after 600", "bash", "-c", ". ./wrapper.sh")...)
			j.awaitOutput("cleaning up")
			// The kernel would merge our TERM with the wrapper's, if that were still pending.
			eventually(t, "the wrapper's TERM to arrive", func() bool {
				status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", j.Process.Pid))
				return strings.Contains(string(status), "ShdPnd:\t0000000000000000")
			})
			send(j, unix.SIGTERM)
			eventually(t, "the signal", func() bool { return strings.Contains(h.read(".local/state/stepwatch/latest"), "received SIGTERM") })
			h.write("done", "")
			j.wantExit(124)
			h.wantRunSummary("1 attempts; rank-stuck [0] stop")
		})
	}
}

func TestTERMForOurGroupReachesAWrappersChildren(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", countSignalsScript)
	h.write("wrapper.sh", `trap 'kill 0' EXIT; trap : TERM; python job.py`)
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
	h.write("job.py", failsOnce)
	h.write("wrapper.sh", "echo wrapper $$"+wrapperThatKillsItsGroup)
	j := h.start("bash", "wrapper.sh", "time.sleep(600)")
	j.awaitOutput("attempt 1")
	must(t, unix.Kill(j.awaitPID(`wrapper (\d+)`), unix.SIGTERM))
	j.wantExit(143)
	h.wantRunSummary("1 attempts")
}

// RETURNN does this when its time is nearly up, so that the worker above it resubmits the job.
func TestJobsINTForItsGroupReachesOurCaller(t *testing.T) {
	t.Parallel()
	for name, command := range map[string]string{"alone": "python job.py", "behind a trap": "bash wrapper.sh"} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", failsOnce)
			h.write("wrapper.sh", wrapperThatKillsItsGroup)
			h.withEnv("FAULT=os.killpg(0, signal.SIGINT)\nwhile True: time.sleep(0.05)")
			j := h.shell(0, `trap 'echo caller got INT' INT; stepwatch `+command+` "$FAULT"; true`)
			equal(t, "the output", j.stdout.String(), "attempt 1\ncaller got INT\n")
			h.wantRunSummary("1 attempts")
		})
	}
}
