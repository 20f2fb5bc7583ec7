package e2e

// These helpers are for the tests of --warm-restart.

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/record"
)

// warmFlags keep the record in the folder "run", where jobs and tests can see when the standby is ready.
const warmFlags = "--warm-restart --dir run --backoff 0 --startup-timeout 200"

// faultsModule is the user's module faults.py. A script calls one of its functions after each step.
const faultsModule = `
import os, time, stepwatch

attempt = int(os.environ["STEPWATCH_ATTEMPT"])

def wait_until(condition):
    while not condition():
        with stepwatch.phase("waiting"):
            time.sleep(0.05)

def standby_is_settled():
    events = open("run/events.jsonl").read()
    return "is ready after" in events or "no standby" in events

def crash_once():
    """In the first attempt, crash as soon as the standby is ready or has failed."""
    if attempt == 1:
        wait_until(standby_is_settled)
        os._exit(3)

def crash_when_told():
    """Crash when the test asks this attempt to, and return when the test says that the job is done."""
    wait_until(lambda: os.path.exists(f"crash-{attempt}") or os.path.exists("done"))
    if os.path.exists(f"crash-{attempt}"):
        os._exit(3)
`

// withWarmRestarts prepares a home for jobs that import faults.py and the libraries that install has written. It leaves
// out testdata/site, because a sitecustomize of the user's own rules out a standby.
func (h *home) withWarmRestarts() *home {
	h.write("faults.py", faultsModule)
	return h.withEnv("PYTHONPATH=" + h.path("site-packages"))
}

// install writes a library of one file, in a folder that counts as installed.
func (h *home) install(name, source string) {
	h.write(filepath.Join("site-packages", name+".py"), source)
}

func (h *home) warmRun() record.Run {
	return decodeStdout[record.Run](h.run(0, "report", "--json", "run"))
}

// wantStarts checks how each attempt has started, as in "cold warm", and returns the notes of all attempts as lines.
func (h *home) wantStarts(want string) (notes string) {
	h.t.Helper()
	var starts []string
	for _, attempt := range h.warmRun().Attempts {
		starts = append(starts, map[bool]string{false: "cold", true: "warm"}[attempt.Warm])
		for _, note := range attempt.WarmNotes {
			notes += fmt.Sprintf("%d: %s\n", attempt.Number, note)
		}
	}
	if got := strings.Join(starts, " "); got != want {
		h.t.Errorf("the attempts have started %q, want %q; the notes are:\n%s", got, want, notes)
	}
	return notes
}

var standbyIsReady = regexp.MustCompile(`the standby \(pid (\d+)\) is ready`)

// awaitStandby waits until this many standbys have become ready in the home's only run, and returns the last of them.
func (h *home) awaitStandby(count int) proc.Process {
	h.t.Helper()
	var found [][]string
	eventually(h.t, "the standby", func() bool {
		logs, _ := filepath.Glob(h.path(".local/state/stepwatch/runs/*/events.jsonl"))
		events, _ := os.ReadFile(append(logs, h.path("run/events.jsonl"))[0])
		found = standbyIsReady.FindAllStringSubmatch(string(events), -1)
		return len(found) >= count
	})
	pid, _ := strconv.Atoi(found[count-1][1])
	standby, err := proc.Find(pid)
	must(h.t, err)
	return standby
}

// awaitEvent waits until the log of the run in the folder "run" matches a regular expression.
func (h *home) awaitEvent(pattern string) {
	h.t.Helper()
	wanted := regexp.MustCompile(pattern)
	eventually(h.t, pattern, func() bool { return wanted.MatchString(h.read("run/events.jsonl")) })
}

func (h *home) awaitFirstStep(attempt int) {
	h.t.Helper()
	h.awaitEvent(fmt.Sprintf(`"first-step","attempt":%d\b`, attempt))
}

// descendantsNamed lists the living processes of one name below a job.
func descendantsNamed(j *job, name string) []proc.Process {
	root, _ := proc.Find(j.Process.Pid)
	isOther := func(p proc.Process) bool { return p.Name != name || p.Dead() }
	return slices.DeleteFunc(proc.WithDescendants(root), isOther)
}
