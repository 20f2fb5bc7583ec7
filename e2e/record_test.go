package e2e

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stepwatch/record"
)

// hangsOnceWithEscapes is a Python script whose first attempt hangs. Its output and the name of the file in which it
// hangs have a terminal escape sequence. TestReport depends on its line numbers.
const hangsOnceWithEscapes = `
import os, time, stepwatch
stepwatch.beat(7)
print("\x1b[2Jtext", flush=True)
if os.environ["STEPWATCH_ATTEMPT"] == "1":
    with stepwatch.phase("eval"): exec(compile("time.sleep(600)", "\x1b[2Jodd\nname.py", "exec"))
`

// checkJSONReportScript reads a JSON report as a user's program would, and checks the keys that programs rely on.
const checkJSONReportScript = `
import json, sys
run = json.load(sys.stdin)
assert run["format"] == 1, run
assert run["exit_code"] == 0, run
assert [attempt["number"] for attempt in run["attempts"]] == [1, 2], run

[incident] = run["incidents"]
keys = ["attempt", "cause", "culprits", "action", "reason", "gpus"]
assert [incident[key] for key in keys] == [1, "rank-stuck", [0], "restart", "restart 1 of 3", []], incident

group = incident["groups"][0]
assert group["ranks"] == [0], group
assert group["frames"][-1] == {"function": "<module>", "file": "<string>", "line": 6}, group

process = incident["processes"][0]
assert process["state"] == "S" and "wchan" in process, process
`

func TestReport(t *testing.T) {
	h := quickTest(t).withEnv("SECRET_TOKEN=hunter2")
	j := h.run(0, splitArgs(shortTimeoutFlags+" --dir", "my run", "python", "-c", hangsOnceWithEscapes)...)
	matches(t, j.stderr.String(), `report +stepwatch report '/.*/my run'\n$`)

	text := h.run(0, "report").stdout.String()
	matches(t, text,
		`with exit code 0`,
		`attempt 1: .*last step 7`,
		`attempt 2: `,
		`rank-stuck`,
		`\\x1b\[2Jodd\\nname.py:1\) > sleep, in phase eval`,
		`restart 1 of 3`)
	if all := text + j.stderr.String() + h.read("my run/incidents/0001/stacks.txt"); strings.Contains(all, "\x1b") {
		t.Errorf("the job's escape reached the terminal:\n%q", all)
	}

	// The record does not have the secret, and only its owner has access to it.
	h.shell(0, `! grep -r hunter2 'my run' && [ -z "$(find 'my run' -perm /077)" ]`)

	h.write("check.py", checkJSONReportScript)
	h.shell(0, `stepwatch report 'my run' --json | python check.py`)

	// stepwatch can analyze its own stacks.txt.
	again := decodeStdout[record.Incident](h.run(0, "analyze", "--json", "my run/incidents/0001/stacks.txt"))
	equal(t, "the cause", again.Cause, "rank-stuck")
}

// Two runs of one Slurm job share a folder. The folder's name means the later run, and the earlier run's log stays.
func TestUsedDirectoryLosesNothing(t *testing.T) {
	h := quickTest(t).withEnv("SLURM_JOB_ID=48211")
	h.run(1, "false")
	h.run(0, "true")
	for suffix, want := range map[string]string{"": "true", "/run-2": "true", "/events.jsonl": "false"} {
		run := decodeStdout[record.Run](h.run(0, "report", "--json", ".local/state/stepwatch/runs/48211"+suffix))
		equal(t, "the command", run.Command[0], want)
	}
}

func TestBadDiskCostsOnlyTheRecord(t *testing.T) {
	t.Parallel()
	mountOnePage := func(h *home, flags uintptr) string {
		needRoot(h.t)
		dir := h.path("disk")
		must(h.t, os.Mkdir(dir, 0o777))
		must(h.t, unix.Mount("small", dir, "tmpfs", flags, "size=4k,mode=777"))
		h.t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
		return dir
	}
	for name, makeBadDir := range map[string]func(*home) string{
		"forbidden": func(*home) string { return "/proc/nowhere" },
		"read-only": func(h *home) string { return mountOnePage(h, unix.MS_RDONLY) },
		"full":      func(h *home) string { return mountOnePage(h, 0) },
		"hung": func(h *home) string {
			dir, _ := h.hungMount(false)
			return dir
		},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "full" {
				skipIfShort(t)
			}
			h := quickTest(t)
			dir := makeBadDir(h)
			if name != "hung" {
				h.withEnv("TMPDIR=" + dir)
			}
			j := h.run(0, splitArgs(shortTimeoutFlags+" --dir "+dir, "python", "-c", hangsOnceWithEscapes)...)
			matches(t, j.stderr.String(), `after step 7`, `restart 1 of 3`)
			equal(t, "the number of complaints", strings.Count(j.stderr.String(), "cannot keep the record"), 1)
			if name == "full" {
				// The event log has taken the disk's only page. No half-written incident may be left.
				run := h.latestRun()
				equal(t, "the incidents and the damage", len(run.Incidents)+len(run.Damage), 0)
				matches(t, h.run(0, "report").stdout.String(), `rank-stuck`)
			}
		})
	}
}

func TestDumpLeavesTheJobRunning(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", `
import os, time, stepwatch
def wait_here():
    os.write(1, b"pid %d\n" % os.getpid())
    while not os.path.exists("done"): time.sleep(0.1)  # This is line 5, wherever in the loop the rank is.
stepwatch.beat(3)
wait_here()`)
	j := h.start("--observe", "sh", "-c", "RANK=0 python job.py & RANK=1 python job.py; wait")
	pid := j.awaitOutput(`pid \d+\npid (\d+)\n`)
	h.awaitLaunch()
	var dump record.Incident
	eventually(t, "both ranks to sleep", func() bool {
		dump = decodeStdout[record.Incident](h.run(0, "dump", "--json"))
		return len(dump.Groups) == 1 && dump.Step != nil
	})
	equal(t, "the ranks", fmt.Sprint(dump.Groups[0].Ranks), "[0 1]")
	equal(t, "the location", dump.Groups[0].Location, "wait_here (job.py:5)")
	equal(t, "the step", *dump.Step, 3)
	equal(t, "the action", dump.Action, "none")
	matches(t, h.run(0, "dump", "--all").stdout.String(),
		`==== rank 1: pid \d+, python, state \w, Python 3`,
		`==== process: pid \d+, sh`)
	// From Yama's scope 1 on, a process that is no ancestor of the rank may not read it.
	if scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); !bytes.ContainsAny(scope, "123") {
		matches(t, h.run(0, "dump", "--pid", pid).stdout.String(), `wait_here \(job.py:5\)`)
	}
	matches(t, h.run(125, "restart").stderr.String(), `started with --observe`)

	h.write("done", "")
	j.wantExit(0)
	h.wantRunSummary("1 attempts")
	matches(t, h.run(125, "dump").stderr.String(), `it has ended`)
}
