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

// panicSites lists the product's functions that a special build can make panic. $PANIC_IN chooses one by its key.
var panicSites = map[string]struct{ folder, declaration string }{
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

// withPanic returns a source file in which the declared function begins by panicking if $PANIC_IN is site.
func withPanic(source, declaration, site string) string {
	start := strings.Index(source, "\n"+declaration)
	body := start + strings.Index(source[start:], " {") + len(" {")
	statement := fmt.Sprintf("\nif panicos.Getenv(`PANIC_IN`) == %q { panic(`on purpose`) }\n", site)
	source = source[:body] + statement + source[body:]

	// The alias avoids a clash with the file's own import of "os".
	const importLine = `import panicos "os"`
	if strings.Contains(source, importLine) {
		return source
	}
	return strings.Replace(source, "\nimport ", "\n"+importLine+"\nimport ", 1)
}

// sourcesWithPanics returns the changed text of each file that has one of the panicSites, by the file's path.
func sourcesWithPanics(t *testing.T) map[string]string {
	t.Helper()
	sources := map[string]string{}
	for site, function := range panicSites {
		folder, err := filepath.Abs(filepath.Join("..", function.folder))
		must(t, err)
		paths, _ := filepath.Glob(folder + "/*.go")
		found := false
		for _, path := range paths {
			content, err := os.ReadFile(path)
			must(t, err)
			if strings.Contains(string(content), "\n"+function.declaration) {
				sources[path] = withPanic(cmp.Or(sources[path], string(content)), function.declaration, site)
				found = true
			}
		}
		if !found {
			t.Fatalf("%s has no %s", function.folder, function.declaration)
		}
	}
	return sources
}

// buildWithPanics builds a stepwatch that obeys $PANIC_IN, and returns its folder. It uses the compiler's overlay,
// so that the product needs no switch for tests.
func buildWithPanics(t *testing.T) (dir string) {
	t.Helper()
	h := newHome(t, "plain")
	replacements := map[string]string{}
	for path, source := range sourcesWithPanics(t) {
		replacements[path] = h.write(filepath.Join("sources", path), source)
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replacements})
	must(t, err)
	dir = filepath.Join(stageDir, "with-panics")
	overlayPath := h.write("overlay.json", string(overlay))
	build := exec.Command("go", "build", "-overlay", overlayPath, "-o", dir+"/stepwatch", "..")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("cannot build: %v\n%s", err, output)
	}
	return dir
}

// idleAfterOneStep is a script that makes one step, and then prints its attempt's number until "done" exists.
const idleAfterOneStep = `exec python -c '
import os, time, stepwatch
stepwatch.beat(1)
while not os.path.exists("done"):
    print(os.environ["STEPWATCH_ATTEMPT"], flush=True)
    time.sleep(0.1)'`

// A panic inside stepwatch loses the result of the part that panicked, and does no harm to the job.
func TestPanicCostsOnlyItsResult(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	buildDir := buildWithPanics(t)
	runUntilPanic := func(t *testing.T, site, script string) (*home, *job) {
		t.Helper()
		runInParallel(t)
		h := newHome(t, "plain").prependPath(buildDir).withEnv("PANIC_IN=" + site)
		j := h.start("--timeout", "0.5", "--startup-timeout", "120", "--metrics-file", "metrics", "sh", "-c", script)
		j.awaitOutput(`stepwatch: .*: on purpose`)
		return h, j
	}

	// The job is idle for longer than its timeout, but after the panic stepwatch cannot trust its evidence of that.
	for _, site := range []string{
		"diagnosis of a stall", "reading of threads", "reading of stacks", "heartbeats", "progress", "output",
	} {
		t.Run(site+" ends no job", func(t *testing.T) {
			h, j := runUntilPanic(t, site, idleAfterOneStep)
			sleepSeconds(2)
			h.write("done", "")
			j.wantExit(0)
			matches(t, j.stdout.String(), `^(1\n)+$`)
			h.wantRunSummary("1 attempts")
		})
	}

	const hang = "sleep 600"
	for site, failure := range map[string]string{
		"report":               hang,
		"metrics":              hang,
		"record":               hang,
		"health check":         hang,
		"health probe":         hang,
		"diagnosis of an exit": "exit 1",
	} {
		t.Run(site+" prevents no restart", func(t *testing.T) {
			_, j := runUntilPanic(t, site, `
				[ $STEPWATCH_ATTEMPT = 1 ] || exec echo restarted
				stepwatch beat --step 1
				`+failure)
			equal(t, "the output", j.wantExit(0).stdout.String(), "restarted\n")
		})
	}

	t.Run("decision ends the run as the job has ended", func(t *testing.T) {
		_, j := runUntilPanic(t, "decision", "stepwatch beat --step 1; exit 3")
		j.wantExit(3)
	})
}
