package e2e

import (
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// countSignalsScript lists the signals that it gets until the file "done" appears, and then exits with 7.
const countSignalsScript = `
import os, signal, stepwatch
wanted = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2]
for number in wanted: signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
stepwatch.beat()
os.write(1, b"listening\n")
got = []
while not os.path.exists("done"):
    if info := signal.sigtimedwait(wanted, 0.02):
        got.append(signal.Signals(info.si_signo).name)
        os.write(1, f"got {got[-1]}\n".encode())
os.write(1, f"signals: {' '.join(got)}\n".encode())
exit(7)
`

// finishCounting leaves room for a duplicate to arrive, and then ends countSignals.
func (h *home) finishCounting() {
	sleepSeconds(1)
	h.write("done", "")
}

func TestEachSignalArrivesOnce(t *testing.T) {
	t.Parallel()
	senders := map[string]func(*job, syscall.Signal){
		"to us":        (*job).signal,
		"to the group": (*job).signalGroup,
		"to every process": func(j *job, sig syscall.Signal) { // as Slurm does without cgroups
			us, err := proc.Find(j.Process.Pid)
			must(j.t, err)
			family := proc.WithDescendants(us)
			for _, p := range append(family[1:], us) {
				p.Signal(sig)
			}
		},
	}
	for name, send := range senders {
		for _, prefix := range []string{"", "setsid"} {
			t.Run(name+"/"+prefix, func(t *testing.T) {
				h := quickTest(t)
				j := h.start(splitArgs(prefix, "python", "-c", countSignalsScript)...)
				j.awaitOutput("listening")
				h.awaitLaunch()
				var sent []string
				for _, sig := range []syscall.Signal{unix.SIGUSR1, unix.SIGUSR2, unix.SIGHUP, unix.SIGQUIT, unix.SIGINT, unix.SIGTERM} {
					send(j, sig)
					sent = append(sent, unix.SignalName(sig))
					j.awaitOutput("got " + unix.SignalName(sig))
				}
				h.finishCounting()
				equal(t, "the signals", j.wantExit(7).awaitOutput(`signals: (.*)`), strings.Join(sent, " "))
				h.wantRunSummary("1 attempts")
			})
		}
	}
}

// awaitLaunch waits until the supervisor has noted the start of its job.
func (h *home) awaitLaunch() {
	eventually(h.t, "the launch", func() bool {
		return strings.Contains(h.read(".local/state/stepwatch/latest"), "attempt-started")
	})
}

func TestSignalsPassAWrapperThatDiesOfThem(t *testing.T) {
	t.Parallel()
	for _, sig := range []syscall.Signal{unix.SIGUSR1, unix.SIGTERM} {
		t.Run(unix.SignalName(sig), func(t *testing.T) {
			h := quickTest(t)
			h.write("count.py", countSignalsScript)
			j := h.start("--kill-after", "120", "sh", "-c", "python count.py; exit $?")
			j.awaitOutput("listening")
			j.signal(sig)
			j.awaitOutput("got")
			h.finishCounting()
			// USR1 spares the wrapper. TERM kills it, and its child is left to finish.
			j.wantExit(map[syscall.Signal]int{unix.SIGUSR1: 7, unix.SIGTERM: 143}[sig])
			equal(t, "the signals", j.awaitOutput(`signals: (.*)`), unix.SignalName(sig))
			h.wantRunSummary("1 attempts")
		})
	}
}

func TestSignalReachesWhatAWrapperStartsMeanwhile(t *testing.T) {
	j := quickTest(t).start("--kill-after", "1h", "sh", "-c", "echo up; while :; do sleep 600 & sleep 0.02; done")
	j.awaitOutput("up")
	j.signal(syscall.SIGTERM)
	j.wantExit(143)
}

func TestUSR1ReachesEachRankOnce(t *testing.T) {
	t.Parallel()
	for name, launch := range map[string]func(*home) []string{
		"torchrun": func(*home) []string { return torchrun(2, "count.py") },
		"openmpi":  func(h *home) []string { return h.mpirun("openmpi", 2, "python", "count.py") },
		"mpich":    func(h *home) []string { return h.mpirun("mpich", 2, "python", "count.py") },
	} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t)
			h.write("count.py", strings.Replace(countSignalsScript, "exit(7)", "", 1))
			j := h.start(launch(h)...)
			j.awaitOutput(`(?s)listening.*listening`)
			j.signal(unix.SIGUSR1)
			j.awaitOutput(`(?s)got SIGUSR1.*got SIGUSR1`)
			h.finishCounting()
			equal(t, "the ranks that got it once", strings.Count(j.wantExit(0).stdout.String(), "signals: SIGUSR1\n"), 2)
		})
	}
}

func TestNohup(t *testing.T) {
	h := quickTest(t)
	j := h.command("nohup", "stepwatch", "sh", "-c", `
		stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ] && exit
		echo started; until [ -e hung-up ]; do sleep 0.05; done; exit 1`).start()
	j.awaitOutput("started")
	j.signalGroup(unix.SIGHUP)
	j.signal(unix.SIGHUP)
	sleepSeconds(1)
	h.write("hung-up", "")
	j.wantExit(0)
	h.wantRunSummary("2 attempts; crash [] restart") // so the hang-up has not counted as the job's end
}

func TestJobThatWasToldToEndMaySave(t *testing.T) {
	t.Parallel()
	for name, wrapper := range map[string]string{"alone": "exec", "behind a wrapper": ""} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("job.py", `
import signal, time, stepwatch
def save(*_):
    with open("model.ckpt", "wb", buffering=0) as file:
        for _ in range(70):
            file.write(bytes(100))
            time.sleep(0.1)
    exit(1)
signal.signal(signal.SIGTERM, save)
print("stepping", flush=True)
while True:
    stepwatch.beat()
    time.sleep(0.05)
`)
			j := h.start(splitArgs("--timeout 2 --startup-timeout 120 --busy-timeout 3 --kill-after 2", "sh", "-c", wrapper+" python job.py; exit")...)
			j.awaitOutput("stepping")
			j.signal(unix.SIGTERM)
			j.wantExit(map[string]int{"exec": 1, "": 143}[wrapper])
			equal(t, "the checkpoint's size", len(h.read("model.ckpt")), 7000)
			h.wantRunSummary("1 attempts")
		})
	}
}

func TestJobThatHangsWhenToldToEndIsKilled(t *testing.T) {
	h := quickTest(t)
	j := h.start(splitArgs("--timeout 2 --startup-timeout 120 --kill-after 0.2", "python", "-c", `
import signal, time, stepwatch
signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
stepwatch.beat()
print("stepping", flush=True)
while True:
    stepwatch.beat()
    time.sleep(0.05)
`)...)
	j.awaitOutput("stepping")
	j.signal(unix.SIGTERM)
	j.wantExit(124)
	h.wantRunSummary("1 attempts; rank-stuck [0] stop")
}

func TestSignalDuringBackoffEndsTheRun(t *testing.T) {
	h := quickTest(t)
	j := h.start("--backoff", "1h", "sh", "-c", "stepwatch beat; exit 1")
	j.awaitOutput(`restart 1 of 3, in 1h`)
	j.signal(unix.SIGTERM)
	j.wantExit(143)
	h.wantRunSummary("1 attempts; crash [] restart")
}

func TestJobEndedBehindOurBackIsNotRestarted(t *testing.T) {
	t.Parallel()
	const script = "import os, time, stepwatch; stepwatch.beat(); print('pids', os.getpid(), os.getppid(), flush=True); time.sleep(600)"
	t.Run("python", func(t *testing.T) {
		h := quickTest(t)
		j := h.start("python", "-c", script)
		must(t, unix.Kill(j.awaitPID(`pids (\d+)`), unix.SIGTERM))
		j.wantExit(143)
		h.wantRunSummary("1 attempts")
	})
	t.Run("torchrun", func(t *testing.T) {
		h := slowTest(t)
		j := h.start(torchrun(1, h.write("job.py", script))...)
		must(t, unix.Kill(j.awaitPID(`pids \d+ (\d+)\n`), unix.SIGTERM))
		j.wantExit(1)
		h.wantRunSummary("1 attempts")
	})
}

func TestQuickSignalsAreNotMultiplied(t *testing.T) {
	h := quickTest(t)
	j := h.start("python", "-c", countSignalsScript)
	j.awaitOutput("listening")
	h.awaitLaunch()
	const sent = 4
	for count := 1; count <= sent; count++ {
		j.signalGroup(unix.SIGINT)
		eventually(t, "the signal", func() bool { return strings.Count(j.stdout.String(), "got SIGINT") >= count })
	}
	h.finishCounting()
	equal(t, "the number of signals", strings.Count(j.wantExit(7).awaitOutput(`signals: (.*)`), "SIGINT"), sent)
}

func TestOtherSignalsOfSchedulersArePassedOn(t *testing.T) {
	h := quickTest(t)
	j := h.start("python", "-c", strings.Replace(countSignalsScript, "wanted = [",
		"wanted = [signal.SIGALRM, signal.SIGXCPU, signal.SIGPWR, signal.SIGABRT, signal.SIGRTMIN, signal.SIGRTMAX, ", 1))
	j.awaitOutput("listening")
	h.awaitLaunch()
	const first, last = 34, 64 // SIGRTMIN and SIGRTMAX
	for i, sig := range []syscall.Signal{unix.SIGALRM, unix.SIGXCPU, unix.SIGPWR, unix.SIGABRT, first, last} {
		j.signal(sig)
		eventually(t, "the signal", func() bool { return strings.Count(j.stdout.String(), "got SIG") > i })
	}
	h.write("done", "")
	equal(t, "the signals", j.wantExit(7).awaitOutput(`signals: (.*)`), "SIGALRM SIGXCPU SIGPWR SIGABRT SIGRTMIN SIGRTMAX")
}

func TestWeDieOnlyOfAnINTThatKilledTheJob(t *testing.T) {
	h := quickTest(t)
	for script, want := range map[string]string{
		"kill -INT $$":  "signal: interrupt",
		"exit 130":      "exit status 130",
		"kill -TERM $$": "exit status 143",
	} {
		j := h.start("sh", "-c", script)
		eventually(t, "the exit", j.hasEnded)
		equal(t, "the end after "+script, j.ProcessState.String(), want)
	}
}
