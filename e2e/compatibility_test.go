package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"stepwatch/report"
)

// format1Test is quickTest with a copy of testdata/format1 as the state folder. The first release, which is commit
// 5d53eb1, wrote the files in that folder, and clients/ there holds that release's clients. Every later release must
// work with these files, so never edit them.
func format1Test(t *testing.T) *home {
	h := quickTest(t)
	must(t, os.CopyFS(h.path("format1"), os.DirFS("testdata/format1")))
	h.shell(0, "cp -r format1 stepwatch") // This copy belongs to the user who runs stepwatch, and so is writable.
	return h.withEnv("XDG_STATE_HOME=" + h.dir)
}

// wantJSONSuperset checks that a JSON value has everything that an older value had. The newer value may add keys.
func wantJSONSuperset(t *testing.T, path string, got, want any) {
	t.Helper()
	switch want := want.(type) {
	case map[string]any:
		object, _ := got.(map[string]any)
		for key, value := range want {
			wantJSONSuperset(t, path+"."+key, object[key], value)
		}
	case []any:
		list, _ := got.([]any)
		equal(t, "the length of "+path, len(list), len(want))
		for i := range min(len(list), len(want)) {
			wantJSONSuperset(t, fmt.Sprint(path, "[", i, "]"), list[i], want[i])
		}
	default:
		equal(t, path, got, want)
	}
}

func parseJSON(t *testing.T, text string) any {
	t.Helper()
	var value any
	must(t, json.Unmarshal([]byte(text), &value))
	return value
}

func TestFormat1IsRead(t *testing.T) {
	h := format1Test(t)
	for name, command := range map[string]string{"report": "report --json stepwatch/run", "nodes": "nodes --json"} {
		want := parseJSON(t, h.read("stepwatch/"+name+".want.json"))
		wantJSONSuperset(t, name, decodeStdout[any](h.run(0, splitArgs(command)...)), want)
	}
	incidents := decodeStdout[struct{ Incidents []any }](h.run(0, "report", "--json", "stepwatch/run")).Incidents
	equal(t, "the number of incidents", len(incidents), 2)
	for i, incident := range incidents {
		path := fmt.Sprintf("stepwatch/run/incidents/%04d/incident.json", i+1)
		wantJSONSuperset(t, path, incident, parseJSON(t, h.read(path)))
	}
	h.run(0, "report", "--html", "page.html", "stepwatch/run")
	h.run(0, "status", "stepwatch/run")
}

// The first release stored this budget after two crashes: a KeyError after step 50, and a bare exit after step 40.
func TestFormat1BudgetIsSpentFurther(t *testing.T) {
	t.Parallel()
	// The file's name is a digest of the command, so the command must stay as it is.
	const (
		budgetPath = "stepwatch/jobs/job-4711/ledger-31d37c054d63.json"
		command    = "--job-id 4711 --max-restarts 3 --backoff 0 sh train.sh"
	)
	t.Run("one restart is left", func(t *testing.T) {
		h := format1Test(t)
		h.write("train.sh", `
			stepwatch beat --step $((45 + STEPWATCH_ATTEMPT))
			exit 5`)
		stderr := h.run(5, splitArgs(command)...).stderr.String()
		matches(t, stderr, `(?s)after step 46.*restart 3 of 3.*after step 47.*no new progress after restart 3 of 3`)
		wantJSONSuperset(t, "the budget", parseJSON(t, h.read(budgetPath)), parseJSON(t, `{
			"format": 1, "best_step": 50, "restarts": 3, "ways": ["crash KeyError", "crash", "crash"],
			"previous": {"way": "crash", "last_step": 47, "saved_early": false}}`))
	})
	t.Run("the previous failure is recognised", func(t *testing.T) {
		h := format1Test(t)
		h.write("train.sh", `
			stepwatch beat --step 40
			exit 4`)
		matches(t, h.run(4, splitArgs(command)...).stderr.String(), `the same failure after step 40 twice`)
		equal(t, "the number of attempts", len(h.latestRun().Attempts), 1)
	})
}

// protocol.txt holds lines in the first release's protocol, and the job sends those lines as they are.
func TestProtocol1IsUnderstood(t *testing.T) {
	h := format1Test(t)
	j := h.run(1, "--dir", "run", "--max-restarts", "0", "python", "-c", `
import os, socket
connection = socket.socket(socket.AF_UNIX)
connection.connect(os.environ["STEPWATCH_SOCKET"])
connection.sendall(open("stepwatch/protocol.txt", "rb").read())
exit(1)`)
	matches(t, j.stderr.String(),
		`^stepwatch: the job crashed with exit code 1 after step 42 .*\n.*crash: rank 3 failed with KeyError: 7\n`)
}

// releasedPython returns a command that runs Python with the first release's client and hook, and not the current ones.
func (h *home) releasedPython(args ...string) []string {
	root := h.path("stepwatch/clients/python")
	return append([]string{"env", "PYTHONPATH=" + root + "/inject:" + root, "python"}, args...)
}

func TestReleasedPythonClientWorks(t *testing.T) {
	t.Parallel()
	t.Run("beats and phases", func(t *testing.T) {
		h := format1Test(t)
		incident := h.runUntilStall("", h.releasedPython("-c", `
import time, stepwatch
assert "/clients/python/" in stepwatch.__file__
with stepwatch.phase("outer", timeout=1.5), stepwatch.phase("inner one"):
    for step in range(1001):
        stepwatch.beat(step)
    time.sleep(600)`)...)
		wantStallInPhase(t, incident, 1000, "inner_one", 1.5)
	})
	t.Run("an uncaught exception", func(t *testing.T) {
		h := format1Test(t)
		// No traceback is printed, so only the client can have reported the exception.
		const script = `
import sys, stepwatch
stepwatch.beat(7)
sys.excepthook = lambda *_: None
raise KeyError("never printed")`
		stderr := h.run(1, splitArgs("--max-restarts 0", h.releasedPython("-c", script)...)...).stderr.String()
		matches(t, stderr, `after step 7`, `rank 0 failed with KeyError: 'never printed'`)
		equal(t, "whether lines were dropped", strings.Contains(stderr, "broke its protocol"), false)
	})
	t.Run("the hook and its answers", func(t *testing.T) {
		h := format1Test(t)
		output := h.checkChainOfGroups(3, h.releasedPython())
		equal(t, "the ranks with the released client", strings.Count(output, "/clients/python/stepwatch/"), 3)
	})
	t.Run("the hook in real PyTorch", func(t *testing.T) {
		h := slowTest(t)
		must(t, os.CopyFS(h.path("stepwatch/clients"), os.DirFS("testdata/format1/clients")))
		rank := h.releasedPython(example("faults/hangs.py"), "chain_of_groups")
		incident := h.runUntilStall("--timeout 3", torchrun(3, splitArgs("--no-python", rank...)...)...)
		equal(t, "the step", *incident.Step, 5)
		matches(t, report.Incident(incident, ""), chainOfGroupsDiagnosis...)
	})
}

func TestReleasedCHeaderWorks(t *testing.T) {
	h := format1Test(t)
	source := h.write("main.c", `
#include "stepwatch.h"
int main(void) {
  stepwatch_phase("big solve", 1.5);
  for (int step = 0; step <= 1000; step++) stepwatch_beat(step);
  return pause();
}
`)
	incident := h.runUntilStall("", h.compile("gcc", "job", "-I"+h.path("stepwatch/clients/c"), source))
	wantStallInPhase(t, incident, 1000, "big_solve", 1.5)
}

// Users' scripts depend on the first release's flags and exit codes, so none of these may go away.
func TestFlagsAndExitCodesStay(t *testing.T) {
	h := quickTest(t)
	for command, flags := range map[string]string{
		"run": `timeout startup-timeout busy-timeout per-rank max-restarts backoff kill-after reap-timeout save-timeout
			observe probe-timeout progress-regex progress-file checkpoint no-inject no-capture dir collect on-incident
			metrics-listen metrics-file verbose check cordon cordon-for max-cordons on-cordon node-name job-id nodes
			node-rank leader`,
		"beat":       "step phase phase-timeout",
		"status":     "json watch",
		"dump":       "json all pid",
		"report":     "json html",
		"analyze":    "json",
		"probe":      "json check probe-timeout",
		"nodes":      "json exclude-list",
		"doctor":     "json python",
		"restart":    "",
		"demo":       "",
		"completion": "",
	} {
		help := h.run(0, command, "--help").stdout.String()
		for flag := range strings.FieldsSeq(flags) {
			matches(t, help, `(?m)^  --`+flag+` `)
		}
	}
	for code, args := range map[int]string{
		0:   "true",
		1:   "probe --check false",
		2:   "probe --check no-such",
		75:  "--check false true",
		124: "--timeout 1 --max-restarts 0 sleep 600",
		125: "--no-such true",
		126: "/etc/passwd",
		127: "no-such",
	} {
		h.run(code, splitArgs(args)...)
	}
}
