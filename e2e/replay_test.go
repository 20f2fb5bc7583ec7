package e2e

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/supervisor/replay"
)

var captureDir = flag.String("capture", "", "write the runs of each passing test as fixtures into this `folder`")

// replayRules is shared by all tests, since its patterns are compiled on their first use.
var replayRules = diagnose.NewRules()

// evidenceOfRuns lists the evidence of each run in this home, whether its folder is the default or one given by --dir.
func (h *home) evidenceOfRuns() [][]record.EvidenceFile {
	inDefaultDir, _ := filepath.Glob(h.path(".local/state/stepwatch/runs/*/events.jsonl"))
	inGivenDir, _ := filepath.Glob(h.path("*/events.jsonl"))
	var runs [][]record.EvidenceFile
	for _, log := range append(inDefaultDir, inGivenDir...) {
		// Some tests damage the record, or kill stepwatch before it has stored anything.
		files, _ := record.FindEvidence(log)
		files = slices.DeleteFunc(files, func(file record.EvidenceFile) bool { return !exists(file.Path) })
		if len(files) > 0 {
			runs = append(runs, files)
		}
	}
	return runs
}

// wantReplaysToAgree checks that the stored evidence of every run in this home leads to the outcome of the run
// itself. Every test ends with this check, so a decision that depends on something unrecorded fails some test.
// The one exception is an error whose telling word was a secret.
func (h *home) wantReplaysToAgree() {
	// A build that panics on purpose decides differently from the one that replays.
	isSabotaged := slices.ContainsFunc(h.env, func(entry string) bool { return strings.HasPrefix(entry, "PANIC_IN=") })
	if isSabotaged || h.t.Failed() {
		return
	}
	for index, files := range h.evidenceOfRuns() {
		for _, file := range files {
			result, err := replay.FromFile(replayRules, file.Path)
			if err != nil {
				h.t.Error(err)
			} else if !result.Same && !result.HasRedactedError() {
				h.t.Errorf("the replay differs from the run:\n%s", result.Text(file.Name))
			}
		}
		if *captureDir != "" && !h.t.Failed() {
			h.captureFixture(index, files)
		}
	}
}

// captureFixture writes a run as a fixture that is named after the test. It replaces the test's earlier fixture.
func (h *home) captureFixture(runIndex int, files []record.EvidenceFile) {
	name := regexp.MustCompile(`[^\w/-]+`).ReplaceAllString(strings.TrimPrefix(h.t.Name(), "Test"), "_")
	if runIndex > 0 {
		name += fmt.Sprint("-", runIndex+1)
	}
	dir := filepath.Join(*captureDir, name)
	earlier, _ := filepath.Glob(dir + "/*" + record.EvidenceExtension)
	for _, path := range append(earlier, dir+"/want.txt") {
		_ = os.Remove(path)
	}
	if leftOut, err := replay.WriteFixture(replayRules, dir, files); err != nil || len(leftOut) > 0 {
		h.t.Error(err, leftOut)
	}
}

// hangsOnceScript steps and then hangs in its first attempt, and succeeds in its second.
const hangsOnceScript = `stepwatch beat --step 1; [ $STEPWATCH_ATTEMPT = 2 ] || sleep 600`

func TestAnalyzeReplaysARunThatWasMoved(t *testing.T) {
	h := quickTest(t)
	h.run(0, splitArgs(shortTimeoutFlags+" --dir run", "sh", "-c", hangsOnceScript)...)
	h.shell(0, "tar cf run.tar run && rm -r run && mkdir copy && tar xf run.tar -C copy")

	const outcome = `(?m)^incident-0001: rank-stuck, rank 0, trigger idle, action restart\n.* the same outcome`
	for _, path := range []string{"", "/", "/incidents/0001", "/incidents/0001/evidence.json.gz"} {
		matches(t, h.run(0, "analyze", "copy/run"+path).stdout.String(), outcome)
	}

	type namedResult struct {
		Name string
		Same bool
	}
	printed := decodeStdout[struct{ Replays []namedResult }](h.run(0, "analyze", "--json", "copy/run"))
	for _, want := range []namedResult{{"incident-0001", true}, {"end", true}} {
		equal(t, fmt.Sprint("whether the JSON has ", want), slices.Contains(printed.Replays, want), true)
	}
}

func TestAnalyzeNamesADamagedFileAndReplaysTheOthers(t *testing.T) {
	h := quickTest(t)
	h.run(0, splitArgs(shortTimeoutFlags+" --dir run", "sh", "-c", hangsOnceScript)...)
	h.shell(0, "mkdir copy && cp -r run copy && truncate --size 100 copy/run/incidents/0001/evidence.json.gz")
	j := h.run(125, "analyze", "copy/run")
	matches(t, j.stderr.String(), `cannot read \S*incidents/0001/evidence.json.gz`)
	matches(t, j.stdout.String(), `(?m)^end: no incident`)

	matches(t, h.run(125, "analyze", "--fixture", "case", "copy/run").stderr.String(), `cannot read \S*incidents/0001/`)
	matches(t, h.read("case/want.txt"), `(?m)^end: no incident`)

	h.shell(0, "rm -r copy/run/incidents")
	matches(t, h.run(125, "analyze", "copy/run").stderr.String(), `incidents/0001/evidence.json.gz: no such file`)
}

func TestAHealthyRunBecomesAFixture(t *testing.T) {
	h := quickTest(t)
	// The job writes a file without a step until the test has seen enough looks.
	script := h.write("private-folder/job.py", `
import os, time, stepwatch
stepwatch.beat(1)
with open("results.bin", "wb") as results:
    while not os.path.exists("done"):
        results.write(os.urandom(8192))
        time.sleep(0.02)
stepwatch.beat(2)
`)
	j := h.start("--verbose", "--dir", "run", "--timeout", "4", "--startup-timeout", "120", "python", script)
	j.awaitOutput(`(?s)first step:(.*?stepwatch: look: ){4}`)
	h.write("done", "")
	j.wantExit(0)
	h.wantRunSummary("1 attempts")

	h.run(0, "analyze", "--fixture", "case", "run")
	matches(t, h.read("case/want.txt"), `(?m)^(pause-\d+|end): no incident`, `looks? .*: working`)
	matches(t, h.run(0, "analyze", "case").stdout.String(), `The run came to the same outcome`)

	host, err := os.Hostname()
	must(t, err)
	contents := h.shell(0, "zcat case/*.json.gz; cat case/want.txt").stdout.String()
	matches(t, contents, `job\.py`)
	for _, private := range []string{"private-folder", h.dir, `"` + host + `"`} {
		equal(t, "whether the fixture holds "+private, strings.Contains(contents, private), false)
	}
}

func TestRestartOnRequestWhileTheOutputIsBlocked(t *testing.T) {
	h := quickTest(t)
	reader, writer, err := os.Pipe()
	must(t, err)
	defer reader.Close()
	must(t, writer.Chmod(0o666))
	const script = "stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ] || head -c 1000000 /dev/zero"
	j := h.command(splitArgs("stepwatch --no-capture "+shortTimeoutFlags, "sh", "-c", script)...)
	j.Stdout = writer
	j.start()
	writer.Close()
	j.awaitOutput(`output-blocked: nobody reads the job's output`)
	h.run(0, "restart")
	j.wantExit(0)
	h.wantRunSummary("2 attempts; output-blocked [] restart")
}

func TestAFixtureListsItsEvidenceAsItsRunDoes(t *testing.T) {
	h := quickTest(t)
	h.run(0, splitArgs(shortTimeoutFlags+" --dir run", "sh", "-c", hangsOnceScript)...)
	h.run(0, "analyze", "--fixture", "case", "run")
	const order = `(?ms)\Aincident-0001: .*^end: no incident`
	matches(t, h.read("case/want.txt"), order)
	matches(t, h.run(0, "analyze", "case").stdout.String(), order)
}
