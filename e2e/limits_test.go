package e2e

import (
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// ulimitTest is like quickTest, but uses the plain build, since the race detector needs terabytes of address space.
func ulimitTest(t *testing.T) *home {
	t.Helper()
	runInParallel(t)
	return newHome(t, "plain")
}

// unusedUsersTaken counts the calls of startAsUnusedUser, so that parallel tests get different users.
var unusedUsersTaken atomic.Uint32

// startAsUnusedUser starts a bash script as a user who has no other process, since ulimit -u counts all the
// processes of a user.
func (h *home) startAsUnusedUser(script string) *job {
	h.t.Helper()
	needRoot(h.t)
	user := uint32(1<<30) + uint32(os.Getpid())*16 + unusedUsersTaken.Add(1)%16
	must(h.t, os.Chown(h.dir, int(user), nobody))
	j := h.command("bash", "-c", script)
	j.SysProcAttr.Credential = &syscall.Credential{Uid: user, Gid: nobody}
	return j.start()
}

// manyProcessesThenHang is a script whose first attempt starts 150 processes and then hangs.
const manyProcessesThenHang = `
[ $STEPWATCH_ATTEMPT = 1 ] || exit 0
for _ in $(seq 150); do sleep 600 & done
stepwatch beat --step 7
wait`

// GOMAXPROCS=256 makes the Go runtime behave as on a large node.
func TestWorksUnderLimits(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, limits := range []string{"-v 1500000 -s 1000000", "-n 128", "-f 0"} {
		t.Run(limits, func(t *testing.T) {
			h := ulimitTest(t).withEnv("GOMAXPROCS=256")
			h.write("job.sh", manyProcessesThenHang)
			j := h.shell(0, "ulimit "+limits+"; exec stepwatch "+shortTimeoutFlags+" sh job.sh")
			matches(t, j.stderr.String(), `after step 7`, `restart 1 of 3`)
		})
	}
}

func TestThreadsDoNotGrowWithTheJobOrTheCores(t *testing.T) {
	h := ulimitTest(t).withEnv("GOMAXPROCS=256")
	h.write("job.sh", manyProcessesThenHang)
	j := h.start(splitArgs(shortTimeoutFlags+" --observe", "sh", "job.sh")...)
	j.awaitOutput(`--observe`)
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", j.Process.Pid))
	must(t, err)
	if len(threads) > 40 {
		t.Errorf("stepwatch has %d threads", len(threads))
	}
	j.signalGroup(unix.SIGTERM)
	j.wantExit(143)
}

func TestLimitsThatAreTooLowAreNamedBeforeTheStart(t *testing.T) {
	t.Parallel()
	for _, limit := range []string{"-v 500000", "-d 100000", "-n 20", "-u 2", "-u 10", "-u 18"} {
		t.Run(limit, func(t *testing.T) {
			h := ulimitTest(t)
			j := h.startAsUnusedUser("ulimit " + limit + "; exec stepwatch echo started").wantExit(125)
			equal(t, "the job's output", j.stdout.String(), "")
			option, _, _ := strings.Cut(limit, " ")
			matches(t, j.stderr.String(), `^stepwatch: .*ulimit `+option)
		})
	}
}

func TestJobSeesItsOwnLimitsAndNoSettingOfOurs(t *testing.T) {
	// The limits and the variables must be the same with and without stepwatch, except for its documented variables.
	const compare = `
		show() {
			"$@" sh -c 'cat /proc/self/limits; env' |
				grep -vE '^((OMPI_)?STEPWATCH_|PYTHONPATH=|NCCL_RAS_ADDR=|_=)' |
				sort
		}
		ulimit -S -v 2000000 -s 65536 -n 200
		diff <(show) <(show stepwatch) >&2`
	h := ulimitTest(t)
	h.shell(0, compare)
	h.run(0, "--check", "echo ${GOMAXPROCS-unset} > seen", "true")
	equal(t, "GOMAXPROCS in a command of the user's", h.read("seen"), "unset\n")
	h.withEnv("GOMAXPROCS=77").shell(0, compare)
}

func TestDescriptorsNearTheLimitReachTheJob(t *testing.T) {
	j := ulimitTest(t).shell(0, `
		exec 63>&1 100>&1
		ulimit -n 64
		exec stepwatch python -c 'import os; os.write(63, b"63 "); os.write(100, b"100")'`)
	equal(t, "the output", j.stdout.String(), "63 100")
}

// usesUpProcessesScript starts a thread whenever ulimit -u allows one. It makes only one step, so that
// stepwatch tries to read its stacks, for which stepwatch needs a new process.
const usesUpProcessesScript = `
import os, threading, time, stepwatch
threading.stack_size(1 << 18)

def take_all() -> None:
    while True:
        try:
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        except RuntimeError:
            return

stepwatch.beat(1)
while not os.path.exists("done"):
    take_all()
    time.sleep(0.002)
print("attempt", os.environ["STEPWATCH_ATTEMPT"], "has finished")
`

func TestJobMayUseUpTheProcessLimit(t *testing.T) {
	h := ulimitTest(t)
	h.write("job.py", usesUpProcessesScript)
	j := h.startAsUnusedUser("ulimit -u 60; exec stepwatch --timeout 1 --startup-timeout 120 python job.py")
	j.awaitOutput(`stacks cannot be read`)
	sleepSeconds(2)
	h.write("done", "")
	equal(t, "the output", j.wantExit(0).stdout.String(), "attempt 1 has finished\n")
}

// Under this memory limit the Go runtime cannot start, but "stepwatch beat" must still count as progress.
func TestShellBeatCountsWhereItCannotRun(t *testing.T) {
	skipIfShort(t)
	h := ulimitTest(t)
	h.run(0, "--timeout", "2", "--startup-timeout", "120", "bash", "-ec", `
		stepwatch beat
		ulimit -v 100000
		for _ in $(seq 40); do
			stepwatch beat
			sleep 0.1
		done`)
	h.wantRunSummary("1 attempts")
}
