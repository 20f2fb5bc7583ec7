package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"stepwatch/record"
	"stepwatch/report"
)

// listedRuns returns what "stepwatch runs --json" says with some further arguments.
func (h *home) listedRuns(args ...string) []report.Summary {
	h.t.Helper()
	return decodeStdout[struct{ Runs []report.Summary }](h.run(0, splitArgs("runs --json", args...)...)).Runs
}

// statesOf gives the state and the trouble of each run, as in "failed [failed incident]; finished []".
func statesOf(runs []report.Summary) string {
	var states []string
	for _, run := range runs {
		states = append(states, fmt.Sprint(run.State, " ", run.Trouble))
	}
	return strings.Join(states, "; ")
}

// arrayTaskScript hangs once in tasks 1 and 2, and trains for ever in task 7.
const arrayTaskScript = `
import os, time, stepwatch
task = os.environ.get("SLURM_ARRAY_TASK_ID")
stepwatch.beat(1)
if task in ("1", "2") and os.environ["STEPWATCH_ATTEMPT"] == "1":
    time.sleep(600)
step = 1
while task == "7":
    step += 1
    stepwatch.beat(step)
    time.sleep(0.1)
`

func TestRunsOfAJobArray(t *testing.T) {
	h := slowTest(t).withEnv("TMPDIR=/tmp")
	h.write("task.py", arrayTaskScript)
	h.write("array.sh", `#!/bin/bash
		echo "$SLURM_JOB_ID" >"raw-$SLURM_ARRAY_TASK_ID"
		case $SLURM_ARRAY_TASK_ID in
			1) export STEPWATCH_TIMEOUT=2 STEPWATCH_DIR=elsewhere ;;
			2) export STEPWATCH_TIMEOUT=2 ;;
		esac
		exec stepwatch --startup-timeout 120 --backoff 0 python task.py`)
	h.write("wide.sh", "#!/bin/bash\nstepwatch srun python task.py\nstepwatch true")
	j := h.runInSlurm(2, `
		sbatch --array 0-2,7 --job-name 'lr <sweep>' --nodelist node1 array.sh
		wide=$(sbatch --parsable --nodes 2 --job-name wide wide.sh)
		echo "$wide" >wide
		runs_attempt() { stepwatch status 1_7 | grep "^running, attempt $1"; }
		await runs_attempt 1
		stepwatch status 1_7
		stepwatch dump 1_7
		stepwatch restart 1_7
		await runs_attempt 2
		scancel --batch --signal TERM 1_7
		drained`).wantExit(0)
	matches(t, j.stdout.String(), `job 1_7 \(lr <sweep>\): python task.py on node1`, `snapshot after step \d+`)

	wide := strings.TrimSpace(h.read("wide"))
	matches(t, h.run(0, "runs").stdout.String(),
		`^JOB +NAME +STARTED +LENGTH +STATE +ATTEMPTS +LOST +TROUBLE\n(.+\n){6}$`,
		`(?m)^1_0 +lr <sweep> .* finished +1 +-$`,
		`(?m)^1_1 +lr <sweep> .* finished +2 +\S+s +rank-stuck: rank 0 on node1$`,
		`(?m)^1_7 +lr <sweep> .* cancelled +2 .*restart requested`)
	equal(t, "the tasks with trouble", len(h.listedRuns("--trouble", "--since", "1h", "1")), 3)

	for _, id := range []string{"1_1", strings.TrimSpace(h.read("raw-1"))} {
		run := decodeStdout[record.Run](h.run(0, "report", "--json", id))
		equal(t, "the directory of job "+id, run.Dir, h.path("elsewhere"))
		equal(t, "the job", run.Slurm.ID, "1_1")
	}
	matches(t, h.run(0, "analyze", "1_2").stdout.String(), `rank-stuck`, `came to the same outcome`)
	matches(t, h.run(0, "analyze", "--fixture", "fixture", "1_1").stdout.String(), `wrote the fixture`)
	for _, command := range []string{"report", "status", "analyze", "restart"} {
		matches(t, h.run(125, command, "1").stderr.String(), `the job is an array; name one task`)
		matches(t, h.run(125, command, "1_3").stderr.String(), `job 1_3`)
	}

	// The job on two nodes has had two runs, and its report leads to the first.
	first := h.run(0, "report", wide).awaitOutput(`other runs of this job:\n.*stepwatch report (\S+)`)
	matches(t, h.run(0, "report", first).stdout.String(), `job +\d+ \(wide\).*node\[1-2\]`, `nodes +node1 node2\n`)
	matches(t, h.run(0, "report", "--html", "-", first).stdout.String(), `Job \d+: wide`, `2 nodes.*node1.*node2`)
	matches(t, h.run(0, "report", "--html", "-", "1", wide).stdout.String(),
		`6 runs, 3 with trouble`, `Job 1_7: lr &lt;sweep&gt;`, `<td>node1\n.*>2 of its 6 runs`)
}

func TestRunsOutsideSlurm(t *testing.T) {
	h := quickTest(t)
	matches(t, h.run(0, "runs").stdout.String(), `^no run is recorded in /`)
	h.run(0, "true")
	h.run(3, "--dir", "my run", "sh", "-c", "exit 3")
	killed := h.start("sleep", "600")
	eventually(t, "the third run", func() bool { return h.listedRuns()[0].State == record.Starting })
	equal(t, "the runs of this moment", len(h.listedRuns("--since", "0.000001")), 1)
	killed.signal(syscall.SIGKILL)
	killed.wantExit(137)
	eventually(t, "the job's end", func() bool { return len(h.processes()) == 0 })

	matches(t, statesOf(h.listedRuns()), `^dead \[dead\]; failed \[failed.*\]; finished \[\]$`)
	equal(t, "the runs with trouble", len(h.listedRuns("--trouble")), 2)
	// The first column names each run.
	name := h.run(0, "runs").awaitOutput(`(?m)^(\S+) +true `)
	matches(t, h.run(0, "report", name).stdout.String(), `command +true\n`)
	matches(t, h.run(0, "runs", "my run").stdout.String(), `(?m)^'my run' +sh -c 'exit 3' .* failed \(3\)`)
	matches(t, h.run(125, "runs", "--since", "yesterday").stderr.String(), `bad value "yesterday" for --since`)
	matches(t, h.run(125, "report", "--trouble").stderr.String(), `add --html FILE`)
	matches(t, h.run(125, "report", "--html", "48211").stderr.String(), `--html needs the name of a file`)

	// A job that is called "runs" stays a job, and TensorBoard's folder of that name is no job.
	h.prependPath(h.dir).shell(0, "mkdir runs")
	equal(t, "the runs", len(h.listedRuns()), 3)
	h.shell(0, "rmdir runs")
	h.write("runs", "#!/bin/sh\necho mine \"$@\"")
	equal(t, "the output", h.run(0, "runs", "--json").stdout.String(), "mine --json\n")
}

func TestRunsBesideAHungFileSystem(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t).withEnv("SLURM_JOB_ID=5")
	h.run(0, "--dir", "good", "true")
	h.run(0, "--dir", "scratch/run", "true")
	h.shell(0, "rm -r scratch")
	h.hungMount(false) // This takes the place of that folder.
	j := h.run(0, "runs")
	matches(t, j.stdout.String(), `^JOB .*\n5 +true .*\n$`)
	matches(t, j.stderr.String(), `warning: the file system of /.*/scratch/run does not answer`)
}

func TestRunOfTheFirstReleaseIsFoundByItsJob(t *testing.T) {
	h := format1Test(t)
	h.shell(0, "mkdir stepwatch/runs && mv stepwatch/run stepwatch/runs/4711")
	matches(t, h.run(0, "runs").stdout.String(), `(?m)^4711 +sh -c .* failed \(75\) +2 +\S+ +gpu-fault on gpu017$`)
	matches(t, h.run(0, "report", "4711").stdout.String(), `job +4711\n`, `rank-stuck`)
}

func TestHangThatIsCancelledBeforeItsTimeoutIsTrouble(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	j := h.start("sh", "-c", "stepwatch beat; exec sleep 600")
	eventually(t, "the job to have been quiet for long", func() bool {
		sleepSeconds(1) // Each reading starts a process.
		status := h.command("stepwatch", "status", "--json").start()
		eventually(t, "the status", status.hasEnded)
		return status.ProcessState.Success() && decodeStdout[record.Status](status).QuietSeconds > 20
	})
	j.signal(syscall.SIGTERM)
	j.wantExit(143)
	matches(t, h.run(0, "report").stdout.String(),
		`had been idle for \S+ when it was told to end`, `lost +\S+ \((9\d|100)%\)`)
	matches(t, h.run(0, "runs", "--trouble").stdout.String(), `cancelled .* stall\n`)
}

func TestJobWithSeveralActiveRunsIsNotRestartedInPart(t *testing.T) {
	h := quickTest(t).withEnv("SLURM_JOB_ID=7")
	const waits = "echo waiting; until [ -e done ]; do sleep 0.1; done"
	first := h.start("sh", "-c", waits)
	second := h.start("sh", "-c", waits)
	eventually(t, "both runs", func() bool {
		return strings.Count(h.run(0, "runs").stdout.String(), "starting") == 2
	})
	matches(t, h.run(125, "restart", "--job", "7").stderr.String(),
		`job 7 has 2 active runs; name one of them: \S+ \S+`)
	h.write("done", "")
	first.wantExit(0)
	second.wantExit(0)
	matches(t, h.run(125, "report", "--html", h.latestRun().Dir).stderr.String(), `--html needs the name of a file`)
	matches(t, h.run(125, "report", "sweep").stderr.String(), `give a job id or a run directory`)
	matches(t, h.run(0, "help", "runs").stdout.String(), `^stepwatch runs \[`)
}
