package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// sabotaged lists the functions that a special build can make panic, by the name that $PANIC_IN gives.
var sabotaged = map[string]struct{ folder, declaration string }{
	"diagnosis of a stall": {"diagnose", "func (r *Rules) Stall("},
	"diagnosis of an exit": {"diagnose", "func (r *Rules) Crash("},
	"reading of threads":   {"probes/stacks", "func CaptureThreads("},
	"reading of stacks":    {"probes/stacks", "func (r *Reader) Read("},
	"decision":             {"restart", "func (l *Ledger) Decide("},
	"heartbeats":           {"supervisor/heartbeat", "func (s *Server) readPage("},
	"progress":             {"supervisor/output", "func (w *Watcher) Poll("},
	"output":               {"supervisor/output", "func (s *splitter) split("},
	"record":               {"record", "func writeFile("},
	"report":               {"report", "func Incident("},
	"metrics":              {"report", "func Metrics("},
	"health check":         {"probes/health", "func (m *Monitor) Baseline("},
	"health probe":         {"probes/health", "func (m *Monitor) Probe("},
}

// withPanic returns a source file in which a function begins by panicking if $PANIC_IN is name.
func withPanic(source, declaration, name string) string {
	start := strings.Index(source, "\n"+declaration)
	body := start + strings.Index(source[start:], " {") + len(" {")
	source = source[:body] + fmt.Sprintf("\nif sabotage.Getenv(`PANIC_IN`) == %q { panic(`on purpose`) }\n", name) + source[body:]
	if strings.Contains(source, `sabotage "os"`) {
		return source
	}
	return strings.Replace(source, "\nimport ", "\nimport sabotage \"os\"\nimport ", 1)
}

// buildSabotaged builds the program with the compiler's overlay, so that the product needs no switch for tests.
func buildSabotaged(t *testing.T) (dir string) {
	t.Helper()
	sources := map[string]string{}
	for name, function := range sabotaged {
		folder, err := filepath.Abs(filepath.Join("..", function.folder))
		must(t, err)
		paths, _ := filepath.Glob(folder + "/*.go")
		found := false
		for _, path := range paths {
			content, err := os.ReadFile(path)
			must(t, err)
			if strings.Contains(string(content), "\n"+function.declaration) {
				sources[path] = withPanic(cmp.Or(sources[path], string(content)), function.declaration, name)
				found = true
			}
		}
		if !found {
			t.Fatalf("%s has no %s", function.folder, function.declaration)
		}
	}
	h := newHome(t, "plain")
	replacements := map[string]string{}
	for path, source := range sources {
		replacements[path] = h.write(filepath.Join("sources", path), source)
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replacements})
	must(t, err)
	dir = filepath.Join(stageDir, "sabotaged")
	output, err := exec.Command("go", "build", "-overlay", h.write("overlay.json", string(overlay)), "-o", dir+"/stepwatch", "..").CombinedOutput()
	if err != nil {
		t.Fatalf("cannot build: %v\n%s", err, output)
	}
	return dir
}

func TestPanicCostsOnlyItsResult(t *testing.T) {
	t.Parallel()
	build := buildSabotaged(t)
	start := func(t *testing.T, part, script string) (*home, *job) {
		t.Helper()
		t.Parallel()
		h := newHome(t, "plain").prependPath(build).withEnv("PANIC_IN=" + part)
		j := h.start("--timeout", "0.5", "--startup-timeout", "120", "--metrics-file", "metrics", "sh", "-c", script)
		j.awaitOutput(`stepwatch: .*: on purpose`)
		return h, j
	}

	// The job is idle for longer than its timeout, but nothing trustworthy says so.
	for _, part := range []string{"diagnosis of a stall", "reading of threads", "reading of stacks", "heartbeats", "progress", "output"} {
		t.Run(part+" ends no job", func(t *testing.T) {
			const script = `exec python -c '
import os, time, stepwatch
stepwatch.beat(1)
while not os.path.exists("done"):
    print(os.environ["STEPWATCH_ATTEMPT"], flush=True)
    time.sleep(0.1)'`
			h, j := start(t, part, script)
			sleepSeconds(2)
			h.write("done", "")
			j.wantExit(0)
			matches(t, j.stdout.String(), `^(1\n)+$`)
			h.wantRunSummary("1 attempts")
		})
	}

	for part, failure := range map[string]string{
		"report": "sleep 600", "metrics": "sleep 600", "record": "sleep 600", "health check": "sleep 600", "health probe": "sleep 600",
		"diagnosis of an exit": "exit 1",
	} {
		t.Run(part+" prevents no restart", func(t *testing.T) {
			_, j := start(t, part, "[ $STEPWATCH_ATTEMPT = 1 ] || exec echo restarted; stepwatch beat --step 1; "+failure)
			equal(t, "the output", j.wantExit(0).stdout.String(), "restarted\n")
		})
	}

	t.Run("decision ends the run as the job has ended", func(t *testing.T) {
		_, j := start(t, "decision", "stepwatch beat --step 1; exit 3")
		j.wantExit(3)
	})
}

func TestRETURNNIsSummedUpWhenItsRelaunchFails(t *testing.T) {
	h := quickTest(t)
	h.write("train", `#!/usr/bin/env python
import os, socket, time
client = socket.socket(socket.AF_UNIX)
client.connect(os.environ["STEPWATCH_SOCKET"])
client.sendall(b'hello 1\nreturnn {"model": "%s/model", "epochs": 3}\nstep 1\n' % os.getcwdb())
while not os.path.exists("done"):
    time.sleep(0.05)
open("model.001", "w").close()
os.remove("train")
raise SystemExit(1)
`)
	j := h.start("--verbose", "--startup-timeout", "0", "./train")
	j.awaitOutput("look: ") // by now stepwatch has noted the epoch from which the attempt began
	h.write("done", "")
	j.wantExit(127)
	matches(t, j.stderr.String(), `cannot run "./train"`, `RETURNN: latest epoch 1 of 3, starts 1`)
}
