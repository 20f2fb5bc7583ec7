package e2e

import (
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// limited is a home with the plain build, since the race detector needs terabytes of address space.
func limited(t *testing.T) *home {
	t.Helper()
	t.Parallel()
	return newHome(t, "plain")
}

var usersTaken atomic.Uint32

// asOwnUser starts a bash script as a user who has no other process, since ulimit -u counts all of a user's.
func (h *home) asOwnUser(script string) *job {
	h.t.Helper()
	needRoot(h.t)
	user := uint32(1<<30) + uint32(os.Getpid())*16 + usersTaken.Add(1)%16
	must(h.t, os.Chown(h.dir, int(user), nobody))
	j := h.command("bash", "-c", script)
	j.SysProcAttr.Credential = &syscall.Credential{Uid: user, Gid: nobody}
	return j.start()
}

// crowdThenHang starts 150 processes, and hangs in its first attempt.
const crowdThenHang = `
[ $STEPWATCH_ATTEMPT = 1 ] || exit 0
for _ in $(seq 150); do sleep 600 & done
stepwatch beat --step 7
wait`

func TestWorksUnderLimits(t *testing.T) {
	t.Parallel()
	for _, limits := range []string{"-v 1500000 -s 1000000", "-n 128", "-f 0"} {
		t.Run(limits, func(t *testing.T) {
			h := limited(t).withEnv("GOMAXPROCS=256")
			h.write("job.sh", crowdThenHang)
			j := h.shell(0, "ulimit "+limits+"; exec stepwatch "+shortTimeoutFlags+" sh job.sh")
			matches(t, j.stderr.String(), `after step 7`, `restart 1 of 3`)
		})
	}
}

func TestThreadsDoNotGrowWithTheJobOrTheCores(t *testing.T) {
	h := limited(t).withEnv("GOMAXPROCS=256")
	h.write("job.sh", crowdThenHang)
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
			j := limited(t).asOwnUser("ulimit " + limit + "; exec stepwatch echo started").wantExit(125)
			equal(t, "the job's output", j.stdout.String(), "")
			matches(t, j.stderr.String(), `^stepwatch: .*ulimit `+limit[:2])
		})
	}
}

func TestJobSeesItsOwnLimitsAndNoSettingOfOurs(t *testing.T) {
	const show = `sh -c 'cat /proc/self/limits; env' | grep -vE '^((OMPI_)?STEPWATCH_|PYTHONPATH=|NCCL_RAS_ADDR=|_=)' | sort`
	const compare = `ulimit -S -v 2000000 -s 65536 -n 200; diff <(` + show + `) <(stepwatch ` + show + `) >&2`
	h := limited(t)
	h.shell(0, compare)
	h.run(0, "--check", "echo ${GOMAXPROCS-unset} > seen", "true")
	equal(t, "GOMAXPROCS in a command of the user's", h.read("seen"), "unset\n")
	h.withEnv("GOMAXPROCS=77").shell(0, compare)
}

func TestDescriptorsNearTheLimitReachTheJob(t *testing.T) {
	j := limited(t).shell(0, `exec 63>&1 100>&1; ulimit -n 64; exec stepwatch python -c 'import os; os.write(63, b"63 "); os.write(100, b"100")'`)
	equal(t, "the output", j.stdout.String(), "63 100")
}

// usesUpProcesses takes every process that becomes free, and makes no more steps, so that it is looked at.
const usesUpProcesses = `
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
	h := limited(t)
	h.write("job.py", usesUpProcesses)
	j := h.asOwnUser("ulimit -u 60; exec stepwatch --timeout 1 --startup-timeout 120 python job.py")
	j.awaitOutput(`stacks cannot be read`)
	sleepSeconds(2)
	h.write("done", "")
	equal(t, "the output", j.wantExit(0).stdout.String(), "attempt 1 has finished\n")
}

func TestShellBeatCountsWhereItCannotRun(t *testing.T) {
	h := limited(t)
	h.run(0, "--timeout", "2", "--startup-timeout", "120", "bash", "-ec",
		`stepwatch beat; ulimit -v 100000; for _ in $(seq 40); do stepwatch beat; sleep 0.1; done`)
	h.wantRunSummary("1 attempts")
}
