package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stepwatch/record"
	"stepwatch/supervisor/doctor"
)

// currentStatus returns what "stepwatch status --json" prints, for the latest run or for the run in a given folder.
func (h *home) currentStatus(runDir ...string) record.Status {
	h.t.Helper()
	return decodeStdout[record.Status](h.run(0, splitArgs("status --json", runDir...)...))
}

// laggingRankScript runs two ranks, of which rank 1 stops at step 3. That rank stops in a phase whose name holds an
// escape sequence, which must reach neither a terminal nor a scraper of metrics.
const laggingRankScript = `
for rank in 0 1; do
	RANK=$rank python -c '
import itertools, os, time, stepwatch
print("up", flush=True)
for step in itertools.count(1):
    stepwatch.beat(step)
    time.sleep(0.05)
    if step == 3 and os.environ["RANK"] == "1":
        with stepwatch.phase("eval\x1b[2J"):
            time.sleep(600)' &
done
wait`

func TestStatus(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1", "NODE_NAME=gpu7")
	j := h.start("--timeout", "10m", "sh", "-c", laggingRankScript)
	j.awaitOutput("up")
	eventually(t, "a rank that lags", func() bool {
		status := h.currentStatus()
		return len(status.Ranks) == 2 && status.Ranks[0].QuietSeconds > status.QuietSeconds+6
	})
	matches(t, h.run(0, "status").stdout.String(),
		`running, attempt 1, step \d+ at [\d.]+/s, quiet for \S+; acting in (10m0s|9m5\ds) unless it moves\n`+
			`steps: from the job's own beats\n\n`+
			`RANK +NODE +STEP +RATE +PHASE +QUIET +GPU\n`+
			`1 +gpu7 +3 .* eval\[2J +\S+ +1\n`+
			`0 +gpu7 +\d+ +[\d.]+/s +- `)

	// On a terminal, the rank that lags is red, and --watch moves the cursor to the top for each update.
	onTerminal := func(env, command string) *job {
		return h.command(splitArgs(env, "script", "--quiet", "--flush", "--command", command, "/dev/null")...)
	}
	coloured := onTerminal("TERM=xterm", "stepwatch status").start().wantExit(0).stdout.String()
	matches(t, coloured, "\x1b\\[31m1 +gpu7")
	plain := onTerminal("NO_COLOR=1", "stepwatch status").start().wantExit(0).stdout.String()
	equal(t, "whether there is colour despite NO_COLOR", strings.Contains(plain, "\x1b"), false)
	watch := onTerminal("TERM=xterm", "stepwatch status --watch")
	defer watch.openStdin().Close()
	watch.start().awaitOutput("(?s)\x1b\\[H.*running.*\x1b\\[H")

	// --watch ends by itself when stepwatch has been killed, or when the run has ended.
	j.signal(syscall.SIGKILL)
	j.wantExit(137)
	matches(t, watch.wantExit(0).stdout.String(), `dead: stepwatch \(pid \d+\) was killed`)
	eventually(t, "the job's end", func() bool { return len(h.processes()) == 0 })
	h.run(3, "sh", "-c", "exit 3")
	matches(t, h.run(0, "status", "--watch").stdout.String(), `ended at .* with exit code 3, in attempt 1`)
}

// A pid on another machine cannot be checked, so the age of the status file tells whether the run is alive.
func TestStatusFromAnotherNode(t *testing.T) {
	h := quickTest(t)
	h.write("run/events.jsonl", `{"event":"run-started","format":1,"pid":1,"machine":"elsewhere"}`)
	for age, want := range map[time.Duration]string{10 * time.Second: record.Running, 10 * time.Minute: record.Dead} {
		written := time.Now().Add(-age).Format(time.RFC3339)
		h.write("run/status.json", fmt.Sprintf(`{"time":%q,"state":"running"}`, written))
		equal(t, "the state", h.currentStatus("run").State, want)
	}
}

// scrapeMetrics returns the metrics that are served at an address, or "" if nothing answers there.
func scrapeMetrics(address string) string {
	response, err := http.Get("http://" + address + "/metrics")
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

func TestMetrics(t *testing.T) {
	h := slowTest(t)
	promtool := needProgram(t, "promtool")
	address := freeAddress(t)
	const jobID = "a\"\n\\b" // In a label, a quote, a newline and a backslash all need escaping.
	const crashInFirstAttempt = `
		if [ $STEPWATCH_ATTEMPT != 2 ]; then
			stepwatch beat
			exit 1
		fi`
	j := h.start("--metrics-listen", address, "--metrics-file", "job.prom", "--job-id", jobID,
		"sh", "-c", crashInFirstAttempt+laggingRankScript)
	var served string
	eventually(t, "rank 1 at step 3 in the metrics", func() bool {
		served = scrapeMetrics(address)
		return strings.Contains(served, `rank="1",node=`) && strings.Contains(served, "} 3\n")
	})
	matches(t, served,
		`stepwatch_attempt\{job_id="a\\"\\\\n\\\\b"\} 2\n`,
		`stepwatch_incidents_total\{.*cause="crash"\} 1\n`)
	j.signal(syscall.SIGTERM)
	j.wantExit(143)
	matches(t, h.read("job.prom"), `stepwatch_up\{.*\} 0\n`)
	h.write("served.prom", served)
	h.shell(0, promtool+" check metrics <job.prom")
	h.shell(0, promtool+" check metrics <served.prom")
	h.shell(0, promtool+" check rules "+example("alerts.yaml"))
}

// Runs 1 to 100 are the oldest of 600, but run 7 has a fresh status file. The folder "notes" is not a run.
func TestOldRunsArePruned(t *testing.T) {
	h := quickTest(t)
	h.shell(0, `
		set -e
		mkdir -p .local/state/stepwatch/runs
		cd .local/state/stepwatch/runs
		mkdir notes {1..600}
		touch -d '9 days ago' {1..100}/events.jsonl
		touch -d '2 days ago' {101..500}/events.jsonl
		touch {501..600}/events.jsonl
		touch 7/status.json`)
	h.run(0, "true")
	for name, want := range map[string]bool{"1": false, "100": false, "7": true, "600": true, "notes": true} {
		_, err := os.Stat(h.path(".local/state/stepwatch/runs/" + name))
		equal(t, "whether "+name+" is left", err == nil, want)
	}
}

// passingDoctorChecks runs "stepwatch doctor", and lists the checks that pass. It leaves out the kernel's log, which
// depends on the machine. It also checks that exactly the failing checks come with a remedy.
func (h *home) passingDoctorChecks(flags ...string) string {
	h.t.Helper()
	results := decodeStdout[struct{ Checks []doctor.Result }](h.run(0, splitArgs("doctor --json", flags...)...)).Checks
	var names []string
	for _, result := range results {
		equal(h.t, "whether "+result.Check+" has a remedy", result.Remedy != "", !result.Works)
		if result.Works && result.Check != "kernel log" {
			names = append(names, result.Check)
		}
	}
	return strings.Join(names, " ")
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	t.Run("with GPUs", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("")
		equal(t, "what works", h.passingDoctorChecks(), "stacks hook nvml cuda records settings")
	})
	t.Run("without Python, a PTX compiler or a state folder", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("no-jit").withEnv("XDG_STATE_HOME=/proc")
		equal(t, "what works", h.passingDoctorChecks("--python", "no-such"), "stacks nvml settings")
	})
	t.Run("under Slurm", func(t *testing.T) {
		j := slowTest(t).runInSlurm(1, `
			stepwatch doctor
			salloc stepwatch doctor
			sbatch --no-requeue --output log --wrap 'stepwatch doctor'
			drained
			cat log`).wantExit(0)
		matches(t, j.stdout.String(), `(?s)ok  requeue.*no  drain.*ok  requeue.*no  requeue.*sbatch --requeue`)
	})
}
