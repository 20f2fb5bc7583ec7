package e2e

import (
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// stubbornChildrenScript starts every kind of process that is hard to get rid of. With the argument "exit" it then
// exits, and with "run" it makes steps until the file "done" exists. A second attempt prints the processes that are
// left of the first. The home's clean-up also fails a test that leaves any process behind.
const stubbornChildrenScript = `
import ctypes, os, signal, sys, threading, time, stepwatch
ready_reader, ready_writer = os.pipe()

def start_child(body):
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(ready_writer, b".")
        body()
        time.sleep(600)

def become_orphan():
    if os.fork():
        os._exit(0)

def keep_changing_pid():
    for _ in range(100000):
        become_orphan()
        time.sleep(0.05)

def end_only_the_main_thread():
    threading.Thread(target=time.sleep, args=[600]).start()
    ctypes.CDLL(None).pthread_exit(0)

def stop():
    os.kill(os.getpid(), signal.SIGSTOP)

def drop_the_environment():
    os.execve("/bin/sleep", ["sleep", "600"], {"HOME": os.environ["HOME"]})

def is_left_over(pid):
    try:
        same_folder = os.readlink(f"/proc/{pid}/cwd") == os.getcwd()
        return same_folder and open(f"/proc/{pid}/comm").read().startswith(("python", "sleep"))
    except OSError:
        return False

if os.environ["STEPWATCH_ATTEMPT"] == "1":
    bodies = [become_orphan, keep_changing_pid, end_only_the_main_thread, stop, drop_the_environment]
    for body in bodies:
        start_child(body)
    for _ in bodies:
        os.read(ready_reader, 1)
    stepwatch.beat()
    print("pid", os.getpid(), flush=True)
    while sys.argv[1] == "run" and not os.path.exists("done"):
        stepwatch.beat()
        time.sleep(0.05)
else:
    other_pids = [pid for pid in os.listdir("/proc") if pid.isdigit() and int(pid) != os.getpid()]
    print("others:", [pid for pid in other_pids if is_left_over(pid)])
`

// awaitNoProcesses waits until all that was started in this home has ended, except for stepwatch's helpers.
func (h *home) awaitNoProcesses() {
	h.t.Helper()
	// A scan of /proc can miss a process that keeps changing its pid. The keeper keeps its pid, and outlives the job.
	isKeeper := func(process proc.Process) bool { return process.Name == proc.KeeperName }
	eventually(h.t, "the keeper to end", func() bool {
		return !slices.ContainsFunc(h.processesWithHelpers(), isKeeper)
	})
	eventually(h.t, "all processes to end", func() bool { return len(h.processes()) == 0 })
}

func TestNoProcessOutlivesItsAttempt(t *testing.T) {
	t.Parallel()
	t.Run("exit", func(t *testing.T) {
		j := quickTest(t).run(0, "--kill-after", "0.2", "python", "-W", "ignore", "-c", stubbornChildrenScript, "exit")
		matches(t, j.stderr.String(), `^stepwatch: ending the processes that the job left behind: python, sleep\n$`)
	})
	t.Run("restart", func(t *testing.T) {
		h := quickTest(t)
		j := h.start("--kill-after", "0.2", "python", "-c", stubbornChildrenScript, "run")
		j.awaitOutput("pid")
		h.awaitLaunch()
		h.run(0, "restart")
		equal(t, "what attempt 2 found", j.wantExit(0).awaitOutput(`others: (.*)`), "[]")
		equal(t, "the trigger", h.onlyIncident().Trigger, "requested")
	})
}

func TestTreeEndsWhenWeAreKilled(t *testing.T) {
	t.Parallel()
	for name, kill := range map[string]func(*job, unix.Signal){
		"alone":          (*job).signal,
		"with its group": (*job).signalGroup,
	} {
		t.Run(name, func(t *testing.T) {
			if name != "alone" {
				skipIfShort(t)
			}
			h := quickTest(t)
			j := h.start("python", "-c", stubbornChildrenScript, "run")
			j.awaitOutput("pid")
			h.awaitLaunch()
			kill(j, unix.SIGKILL)
			began := time.Now()
			h.awaitNoProcesses()
			t.Logf("gone after %v", time.Since(began))
			if run := h.latestRun(); run.ExitCode != nil || len(run.Attempts) != 1 {
				t.Errorf("the record has the exit code %v and %d attempts", run.ExitCode, len(run.Attempts))
			}
		})
	}
}

func TestTorchrunsRanksEndWhenWeAreKilled(t *testing.T) {
	h := slowTest(t)
	j := h.start(torchrun(2, example("faults/hangs.py"), "stuck_worker")...)
	eventually(t, "the workers", func() bool {
		return slices.ContainsFunc(h.processes(), func(p proc.Process) bool { return p.Name == "pt_data_worker" })
	})
	j.signalGroup(unix.SIGKILL)
	h.awaitNoProcesses()
}

// The keeper is the helper process between stepwatch and the job. When it is killed, stepwatch adopts the job's
// processes, and must not mistake its inherited child, which runs cat, for one of them.
func TestJobSurvivesItsKeeper(t *testing.T) {
	h := quickTest(t)
	const command = `exec stepwatch --kill-after 0.2 python -c "$0" run > >(cat; echo spared)`
	j := h.command("bash", "-c", command, stubbornChildrenScript).start()
	mainProcess, err := proc.Find(j.awaitPID(`pid (\d+)\n`))
	must(t, err)
	h.awaitLaunch()
	must(t, unix.Kill(mainProcess.Parent, unix.SIGKILL))
	j.awaitOutput(`sw-keeper was killed; the job goes on`)
	h.write("done", "")
	j.wantExit(0).awaitOutput("spared")
	h.awaitNoProcesses()
}

func TestOtherProcessesAreNeverTouched(t *testing.T) {
	h := quickTest(t)
	// Two processes are not the job's. stepwatch inherits one as a child from the shell that execs it. The other is a
	// neighbour that sends heartbeats to stepwatch's socket.
	j := h.command("bash", "-c", `
		sleep 600 >/dev/null 2>&1 &
		echo inherited $!
		exec stepwatch --timeout 1 --startup-timeout 120 --max-restarts 0 sh -c '
			echo socket $STEPWATCH_SOCKET
			exec sleep 600'`).start()
	neighbour := h.command("STEPWATCH_SOCKET="+j.awaitOutput(`socket (\S+)\n`), "python", "-c", `
import os, socket, time
client = socket.socket(socket.AF_UNIX)
client.connect(os.environ["STEPWATCH_SOCKET"])
client.send(b"hello 1 rank=1\nstep 1\n")
time.sleep(600)`).start()
	j.wantExit(124)
	inherited := j.awaitPID(`inherited (\d+)`)
	equal(t, "the state of the inherited child", processState(inherited), "S")
	equal(t, "whether the neighbour has ended", neighbour.hasEnded(), false)
	must(t, unix.Kill(inherited, unix.SIGKILL))
	eventually(t, "the inherited child's end", func() bool { return len(proc.Environ(inherited)) == 0 })
}

// A survivor is a process that outlives SIGKILL. Here it waits for a file system that never answers.
func TestSurvivorForbidsARestart(t *testing.T) {
	h := quickTest(t)
	dir, release := h.hungMount(true)
	j := h.run(75, splitArgs(shortTimeoutFlags+" --kill-after 0.2 --reap-timeout 1", "python", "-c", `
import sys, stepwatch
def load_shard(): open(sys.argv[1])
stepwatch.beat()
load_shard()`, dir+"/shard")...)
	matches(t, j.stderr.String(),
		`load_shard \(<string>:3\)`,
		`survivor pid \d+ \(python\) survived SIGKILL, in state D`)
	h.wantRunSummary("1 attempts; storage [0] cordon")
	survivor := h.onlyIncident().Survivors[0].PID
	release()
	eventually(t, "the survivor's end", func() bool {
		return !exists("/proc/"+strconv.Itoa(survivor)) || processState(survivor) == "Z"
	})
}

func TestObserveOnlyReports(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	j := h.start(splitArgs("--observe "+shortTimeoutFlags, "sh", "-c", `
		stepwatch beat
		until [ -e done ]; do sleep 0.2; done
		sleep 600 >/dev/null 2>&1 &
		echo left $!
		exit 3`)...)
	j.awaitOutput(`action +none: --observe`)
	h.write("done", "")
	left := j.wantExit(3).awaitPID(`left (\d+)`)
	matches(t, h.runSummary(), `^1 attempts; rank-stuck \[0\] none; crash \[\] none$`)
	sleepSeconds(3) // The keeper would have ended the leftover by now, if it were going to.
	equal(t, "the state of the leftover", processState(left), "S")
	must(t, unix.Kill(left, unix.SIGKILL))
	h.awaitNoProcesses()
}

func TestProcessThatIsLeftRunningMayPrint(t *testing.T) {
	h := quickTest(t)
	j := h.shell(0, `
		stepwatch --observe sh -c '
			(
				until [ -e exited ]; do sleep 0.05; done
				echo late
				echo later >&2
				touch survived
			) &
			echo early' >out 2>err
		cat out
		touch exited`)
	equal(t, "the output at stepwatch's exit", j.stdout.String(), "early\n")
	eventually(t, "the late output", func() bool {
		return h.read("out") == "early\nlate\n" && h.read("err") == "later\n"
	})
	h.awaitNoProcesses()
	_, err := os.Stat(h.path("survived"))
	must(t, err)
}

// stubbornCommand ignores TERM. It has children in its own process group, in another group and in another session.
const stubbornCommand = `
trap '' TERM
sleep 600 &
timeout 600 sleep 600 &
(setsid sleep 600 &)
echo >started
wait`

func TestUsersCommandsEndWhenWeAreKilled(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{
		"--check":       {"--check", stubbornCommand, "true"},
		"--collect":     {"--collect", stubbornCommand, "sh", "-c", "stepwatch beat; exec sleep 600"},
		"--on-incident": {"--on-incident", stubbornCommand, "sh", "-c", "stepwatch beat; exit 1"},
		"--on-cordon":   {"--on-cordon", stubbornCommand, "--check", "exit 1", "true"},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "--check" {
				skipIfShort(t)
			}
			h := quickTest(t)
			j := h.start(splitArgs(shortTimeoutFlags+" --max-restarts 0 --probe-timeout 600", args...)...)
			eventually(t, "the command", func() bool { return h.read("started") != "" })
			j.signalGroup(unix.SIGKILL)
			h.awaitNoProcesses()
		})
	}
}

func TestLateCommandEndsWithAllItsChildren(t *testing.T) {
	h := quickTest(t)
	j := h.start("--max-restarts", "0", "--on-incident", stubbornCommand, "sh", "-c", "stepwatch beat; exit 1")
	eventually(t, "the command", func() bool { return h.read("started") != "" })
	j.signal(unix.SIGTERM) // This cuts stepwatch's wait for the command short.
	j.wantExit(1)
	h.awaitNoProcesses()
}

// stepwatch is PID 1 here, as in a container. The job ends only when the orphans have gone from /proc.
func TestOrphansAreReapedByPID1(t *testing.T) {
	h := quickTest(t)
	needRoot(t)
	// The orphans come from outside the job, as those of "docker exec" do.
	j := h.command("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", `
		(
			until [ -e started ]; do sleep 0.05; done
			for i in 1 2 3; do (sleep 0.1 & echo $! >>orphans); done
			touch made
		) &
		exec stepwatch --check 'exit 0' sh -c '
			touch started
			until [ -e made ]; do sleep 0.05; done
			for pid in $(cat orphans); do while [ -e /proc/$pid ]; do sleep 0.05; done; done
			cat /proc/1/comm
			kill -INT $$'`)
	j.SysProcAttr.Credential = nil
	equal(t, "PID 1", j.start().wantExit(130).stdout.String(), "stepwatch\n")
}
