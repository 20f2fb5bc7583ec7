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

func (h *home) status() record.Status {
	h.t.Helper()
	return decodeStdout[record.Status](h.run(0, "status", "--json"))
}

// oneLags has a rank 1 that stops at step 3, in a phase whose name is for a terminal or a scraper to trip over.
const oneLags = `
for r in 0 1; do RANK=$r python -c '
import itertools, os, time, stepwatch
print("up", flush=True)
for step in itertools.count(1):
    stepwatch.beat(step)
    time.sleep(0.05)
    if step == 3 and os.environ["RANK"] == "1":
        with stepwatch.phase("eval\x1b[2J"): time.sleep(600)' & done; wait`

func TestStatus(t *testing.T) {
	h := quickTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1", "NODE_NAME=gpu7")
	j := h.start("--timeout", "10m", "sh", "-c", oneLags)
	j.awaitOutput("up")
	eventually(t, "a laggard", func() bool { s := h.status(); return len(s.Ranks) == 2 && s.Ranks[0].QuietSeconds > s.QuietSeconds+6 })
	matches(t, h.run(0, "status").stdout.String(),
		`running, attempt 1, step \d+ at [\d.]+/s, quiet for \S+; acting in (10m0s|9m5\ds) unless it moves\n\n`+
			`RANK +NODE +STEP +RATE +PHASE +QUIET +GPU\n1 +gpu7 +3 .* eval\[2J +\S+ +1\n0 +gpu7 +\d+ +[\d.]+/s +- `)

	onTerminal := func(env, command string) *job {
		return h.command(splitArgs(env, "script", "--quiet", "--flush", "--command", command, "/dev/null")...)
	}
	matches(t, onTerminal("TERM=xterm", "stepwatch status").start().wantExit(0).stdout.String(), "\x1b\\[31m1 +gpu7")
	equal(t, "whether NO_COLOR has colour", strings.Contains(onTerminal("NO_COLOR=1", "stepwatch status").start().wantExit(0).stdout.String(), "\x1b"), false)
	watch := onTerminal("TERM=xterm", "stepwatch status --watch")
	defer watch.openStdin().Close()
	watch.start().awaitOutput("(?s)\x1b\\[H.*running.*\x1b\\[H")

	j.signal(syscall.SIGKILL)
	j.wantExit(137)
	matches(t, watch.wantExit(0).stdout.String(), `dead: stepwatch \(pid \d+\) was killed`)
	eventually(t, "the job's end", func() bool { return len(h.processes()) == 0 })
	h.run(3, "sh", "-c", "exit 3")
	matches(t, h.run(0, "status", "--watch").stdout.String(), `ended at .* with exit code 3, in attempt 1`)
}

func TestStatusFromAnotherNode(t *testing.T) {
	h := quickTest(t)
	h.write("run/events.jsonl", `{"event":"run-started","format":1,"pid":1,"machine":"elsewhere"}`)
	for age, want := range map[time.Duration]string{10 * time.Second: record.Running, 10 * time.Minute: record.Dead} {
		h.write("run/status.json", fmt.Sprintf(`{"time":%q,"state":"running"}`, time.Now().Add(-age).Format(time.RFC3339)))
		equal(t, "the state", decodeStdout[record.Status](h.run(0, "status", "--json", "run")).State, want)
	}
}

func TestMetrics(t *testing.T) {
	h := slowTest(t)
	promtool := needProgram(t, "promtool")
	address := freeAddress(t)
	j := h.start("--metrics-listen", address, "--metrics-file", "job.prom", "--job-id", "a\"\n\\b", "sh", "-c",
		`[ $STEPWATCH_ATTEMPT = 2 ] || { stepwatch beat; exit 1; }; `+oneLags)
	var text []byte
	eventually(t, "the metrics", func() bool {
		if response, err := http.Get("http://" + address + "/metrics"); err == nil {
			text, _ = io.ReadAll(response.Body)
			response.Body.Close()
		}
		return strings.Contains(string(text), `rank="1",node=`) && strings.Contains(string(text), "} 3\n")
	})
	matches(t, string(text), `stepwatch_attempt\{job_id="a\\"\\\\n\\\\b"\} 2\n`, `stepwatch_incidents_total\{.*cause="crash"\} 1\n`)
	j.signal(syscall.SIGTERM)
	j.wantExit(143)
	matches(t, h.read("job.prom"), `stepwatch_up\{.*\} 0\n`)
	h.write("served.prom", string(text))
	h.shell(0, fmt.Sprintf(`%[1]s check metrics <job.prom && %[1]s check metrics <served.prom && %[1]s check rules %s`, promtool, example("alerts.yaml")))
}

func TestRecordsHoldNoSecrets(t *testing.T) {
	h := quickTest(t).withEnv(`HF_TOKEN=hf_Sup3r"Secret`, "TOKENIZERS_PARALLELISM=false")
	h.shell(75, `stepwatch `+shortTimeoutFlags+` --collect env --check '[ ! -e up ] || ! echo $HF_TOKEN' sh -c 'touch up; echo $0 false; stepwatch beat; sleep 600' "$HF_TOKEN"`)
	h.run(0, "report", "--html", "page.html")
	equal(t, "the output", h.onlyIncident().Output[0], "[redacted] false")
	h.shell(0, `! grep -r Sup3r .local page.html && [ -z "$(find .local/state/stepwatch page.html ! -type l -perm /077)" ]`)
}

func TestOldRunsArePruned(t *testing.T) {
	h := quickTest(t)
	h.shell(0, `mkdir -p .local/state/stepwatch/runs && cd $_ && mkdir notes {1..600} && touch {501..600}/events.jsonl &&
		touch -d '2 days ago' {101..500}/events.jsonl && touch -d '9 days ago' {1..100}/events.jsonl && touch 7/status.json`)
	h.run(0, "true")
	for name, want := range map[string]bool{"1": false, "100": false, "7": true, "600": true, "notes": true} {
		_, err := os.Stat(h.path(".local/state/stepwatch/runs/" + name))
		equal(t, "whether "+name+" is left", err == nil, want)
	}
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	working := func(h *home, args ...string) (names string) {
		for _, r := range decodeStdout[struct{ Checks []doctor.Result }](h.run(0, append([]string{"doctor", "--json"}, args...)...)).Checks {
			equal(t, "whether "+r.Check+" has a remedy", r.Remedy != "", !r.Works)
			if r.Works && r.Check != "kernel log" {
				names += r.Check + " "
			}
		}
		return names
	}
	t.Run("with GPUs", func(t *testing.T) {
		equal(t, "what works", working(quickTest(t).withFakeDriver("")), "stacks hook nvml cuda records ")
	})
	t.Run("with little", func(t *testing.T) {
		equal(t, "what works", working(quickTest(t).withFakeDriver("no-jit").withEnv("XDG_STATE_HOME=/proc"), "--python", "no-such"), "stacks nvml ")
	})
	t.Run("under Slurm", func(t *testing.T) {
		j := slowTest(t).runInSlurm(1, "stepwatch doctor; salloc stepwatch doctor").wantExit(0)
		matches(t, j.stdout.String(), `(?s)ok  requeue.*no  drain.*no  requeue.*sbatch --requeue`)
	})
}
