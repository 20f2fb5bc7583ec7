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
for number in wanted:
    signal.signal(number, lambda *_: None)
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

// finishCounting leaves time for a duplicate signal to arrive, and then ends countSignalsScript.
func (h *home) finishCounting() {
	sleepSeconds(1)
	h.write("done", "")
}

// signalEveryProcess signals stepwatch's descendants one by one, and stepwatch last, as Slurm does without cgroups.
func signalEveryProcess(j *job, sig syscall.Signal) {
	stepwatch, err := proc.Find(j.Process.Pid)
	must(j.t, err)
	descendants := proc.WithDescendants(stepwatch)[1:]
	for _, p := range append(descendants, stepwatch) {
		p.Signal(sig)
	}
}

func TestEachSignalArrivesOnce(t *testing.T) {
	t.Parallel()
	signals := []syscall.Signal{unix.SIGUSR1, unix.SIGUSR2, unix.SIGHUP, unix.SIGQUIT, unix.SIGINT, unix.SIGTERM}
	for name, send := range map[string]func(*job, syscall.Signal){
		"to stepwatch":     (*job).signal,
		"to the group":     (*job).signalGroup,
		"to every process": signalEveryProcess,
	} {
		// With setsid, the job leaves stepwatch's process group.
		for _, prefix := range []string{"", "setsid"} {
			t.Run(name+"/"+prefix, func(t *testing.T) {
				if prefix != "" || name == "to every process" {
					skipIfShort(t)
				}
				h := quickTest(t)
				j := h.start(splitArgs(prefix, "python", "-c", countSignalsScript)...)
				j.awaitOutput("listening")
				h.awaitLaunch()
				var sent []string
				for _, sig := range signals {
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

// awaitLaunch waits until stepwatch has recorded the start of its job.
func (h *home) awaitLaunch() {
	h.t.Helper()
	h.awaitInEventLog("attempt-started")
}

// awaitInEventLog waits for a text in the event log of the latest run.
func (h *home) awaitInEventLog(text string) {
	h.t.Helper()
	eventually(h.t, text+" in the event log", func() bool {
		return strings.Contains(h.read(".local/state/stepwatch/latest"), text)
	})
}

func TestSignalsPassAWrapperThatDiesOfThem(t *testing.T) {
	t.Parallel()
	// stepwatch keeps USR1 from the wrapper. TERM kills the wrapper, and the wrapper's child is left to finish.
	for sig, exitCode := range map[syscall.Signal]int{unix.SIGUSR1: 7, unix.SIGTERM: 143} {
		t.Run(unix.SignalName(sig), func(t *testing.T) {
			h := quickTest(t)
			h.write("count.py", countSignalsScript)
			j := h.start("--kill-after", "120", "sh", "-c", "python count.py; exit $?")
			j.awaitOutput("listening")
			j.signal(sig)
			j.awaitOutput("got")
			h.finishCounting()
			j.wantExit(exitCode)
			equal(t, "the signals", j.awaitOutput(`signals: (.*)`), unix.SignalName(sig))
			h.wantRunSummary("1 attempts")
		})
	}
}

// A child that missed the TERM would keep stepwatch waiting, because --kill-after is an hour.
func TestSignalReachesWhatAWrapperStartsMeanwhile(t *testing.T) {
	j := quickTest(t).start("--kill-after", "1h", "sh", "-c", `
		echo up
		while :; do
			sleep 600 &
			sleep 0.02
		done`)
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
			output := j.wantExit(0).stdout.String()
			equal(t, "the ranks that got the signal once", strings.Count(output, "signals: SIGUSR1\n"), 2)
		})
	}
}

func TestNohup(t *testing.T) {
	h := quickTest(t)
	j := h.command("nohup", "stepwatch", "sh", "-c", `
		stepwatch beat
		[ $STEPWATCH_ATTEMPT = 2 ] && exit
		echo started
		until [ -e hung-up ]; do sleep 0.05; done
		exit 1`).start()
	j.awaitOutput("started")
	j.signalGroup(unix.SIGHUP)
	j.signal(unix.SIGHUP)
	sleepSeconds(1)
	h.write("hung-up", "")
	j.wantExit(0)
	// The restart shows that stepwatch has not taken the HUP for a request to end the run.
	h.wantRunSummary("2 attempts; crash [] restart")
}

// After the TERM the job saves for seven seconds, which is longer than each of the timeouts and than --kill-after.
func TestJobThatWasToldToEndMaySave(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for name, c := range map[string]struct {
		script   string
		exitCode int
	}{
		"alone":            {script: "exec python job.py", exitCode: 1},
		"behind a wrapper": {script: "python job.py; exit", exitCode: 143},
	} {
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
			const flags = "--timeout 2 --startup-timeout 120 --busy-timeout 3 --kill-after 2"
			j := h.start(splitArgs(flags, "sh", "-c", c.script)...)
			j.awaitOutput("stepping")
			j.signal(unix.SIGTERM)
			j.wantExit(c.exitCode)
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

// Somebody sends TERM to the job's main process, and not to stepwatch.
func TestJobEndedBehindOurBackIsNotRestarted(t *testing.T) {
	t.Parallel()
	const script = `
import os, time, stepwatch
stepwatch.beat()
print("pids", os.getpid(), os.getppid(), flush=True)
time.sleep(600)`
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
	const others = "signal.SIGALRM, signal.SIGXCPU, signal.SIGPWR, signal.SIGABRT, signal.SIGRTMIN, signal.SIGRTMAX, "
	j := h.start("python", "-c", strings.Replace(countSignalsScript, "wanted = [", "wanted = ["+others, 1))
	j.awaitOutput("listening")
	h.awaitLaunch()
	const (
		sigRTMin = 34
		sigRTMax = 64
	)
	for i, sig := range []syscall.Signal{unix.SIGALRM, unix.SIGXCPU, unix.SIGPWR, unix.SIGABRT, sigRTMin, sigRTMax} {
		j.signal(sig)
		eventually(t, "the signal", func() bool { return strings.Count(j.stdout.String(), "got SIG") > i })
	}
	h.write("done", "")
	received := j.wantExit(7).awaitOutput(`signals: (.*)`)
	equal(t, "the signals", received, "SIGALRM SIGXCPU SIGPWR SIGABRT SIGRTMIN SIGRTMAX")
}

// A shell ends a loop only if its command has died of INT, so stepwatch then dies of INT too. Otherwise it exits.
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
