package e2e

import (
	"os"
	"strings"
	"testing"
)

// imageDefinition describes an image with no programs of its own. Jobs bind the host's /usr and the tools into it.
const imageDefinition = `Bootstrap: scratch
%setup
	cd $APPTAINER_ROOTFS
	mkdir usr nonexistent
	for folder in bin lib lib64; do ln -s usr/$folder $folder; done
	cp /etc/passwd /etc/group /etc/hosts etc/
%environment
	export PYTHONPATH=/opt/image
%runscript
	exec python3 "$@"
`

// withImage builds the sandbox "image" in the home, as the tests' user, and puts Apptainer on PATH.
func (h *home) withImage() *home {
	h.t.Helper()
	needProgram(h.t, toolsDir+"/apptainer/bin/apptainer")
	h.prependPath(toolsDir + "/apptainer/bin")
	h.write("image.def", imageDefinition)
	h.shell(0, "apptainer build --sandbox image image.def")
	return h.withEnv("APPTAINER_BIND=/usr,"+toolsDir+","+h.dir, "APPTAINER_PWD="+h.dir)
}

// copyTestdata copies a file or a folder of testdata into the home.
func (h *home) copyTestdata(name string) {
	h.t.Helper()
	text, err := os.ReadFile("testdata/" + name)
	if err == nil {
		h.write(name, string(text))
		return
	}
	must(h.t, os.CopyFS(h.dir, os.DirFS("testdata/"+name)))
}

// beatOnce crashes after a step in its first attempt. In its second it prints what it sees.
const beatOnce = `
import os, sys, stepwatch
stepwatch.beat(7)
assert os.environ["STEPWATCH_ATTEMPT"] == "2"
entries = [entry for entry in os.environ["PYTHONPATH"].split(":") if "stepwatch" not in entry]
print("_stepwatch_imports" in sys.modules, entries, os.environ.get("HOST_ONLY"), sys.argv[1:])`

func TestApptainerGetsTheSocketAndTheHookAndKeepsItsPythonPath(t *testing.T) {
	h := slowTest(t).withImage().withEnv("HOST_ONLY=host")
	h.write("job.py", beatOnce)
	h.write("variables", "PYTHONPATH=/from/file\n")
	h.write("job.sh", `singularity exec -C image python3 job.py "$@"`)
	const arguments = ` -e 'two words' '$HOME'`
	for command, want := range map[string]string{
		"apptainer exec image python3 job.py":                            "['/opt/image'] host",
		"apptainer exec --cleanenv image python3 job.py":                 "['/opt/image'] None",
		"apptainer -q exec --containall image python3 job.py":            "['/opt/image'] None",
		"apptainer exec --compat image python3 job.py":                   "['/opt/image'] None",
		"singularity run -ec image job.py":                               "['/opt/image'] None",
		"apptainer exec -e --env PYTHONPATH=/given image python3 job.py": "['/given'] None",
		"apptainer exec -c --env-file variables -- image python3 job.py": "['/from/file'] host",
		"env APPTAINER_CONTAINALL=1 apptainer exec image python3 job.py": "['/opt/image'] None",
		"bash job.sh": "['/opt/image'] None",
	} {
		j := h.shell(0, "stepwatch "+command+arguments)
		equal(t, "the output of "+command, j.stdout.String(), "True "+want+" ['-e', 'two words', '$HOME']\n")
		matches(t, j.stderr.String(), `crashed with exit code 1 after step 7`, `rank 0 failed with AssertionError`)
	}
}

func TestExportedFunctionReachesBashInAContainer(t *testing.T) {
	h := slowTest(t).withImage()
	j := h.shell(0, `
		train() { echo "attempt $STEPWATCH_ATTEMPT"; }
		export -f train
		stepwatch apptainer exec image bash -c train`)
	equal(t, "the output", j.stdout.String(), "attempt 1\n")
}

// The container has its own pids, so the ids that its threads know differ from those that stepwatch sees.
func TestTrainingInAContainerHangsAndCrashes(t *testing.T) {
	h := slowTest(t).withImage()
	h.copyTestdata("faulty_training.py")
	command := torchrun(2, "faulty_training.py")
	command[0] = toolsDir + "/torch2.4/bin/torchrun"
	const container = "apptainer exec --containall --env OMP_NUM_THREADS=1,GLOO_SOCKET_IFNAME=lo image"
	j := h.run(0, splitArgs("--timeout 4 --startup-timeout 120 "+container, command...)...)
	h.wantRunSummary("3 attempts; rank-stuck [1] restart; crash [1] restart")
	matches(t, j.stdout.String(), `done with /opt/image\n`)
	matches(t, j.stderr.String(),
		`no progress for \S+ after step 24`,
		`wait_for_storage \(faulty_training.py:\d+\)`,
		`rank 1 failed with OSError: the batch is damaged`)
	equal(t, "whether the hook is missed", strings.Contains(j.stderr.String(), "without stepwatch's hook"), false)
}

// A launcher in the container reports the death of a rank by the pid that the rank has there.
func TestLauncherInAContainerTellsHowARankHasDied(t *testing.T) {
	h := slowTest(t).withImage()
	h.write("rank.py", "import os, stepwatch, sys; stepwatch.beat(1); sys.stdin.read(); os.kill(os.getpid(), 9)")
	h.write("launch.sh", `
		RANK=1 python3 rank.py <&0 &
		wait
		echo "failed (exitcode: -9) local_rank: 0 (pid: $!) of binary: python3"
		exit 1`)
	j := h.command(splitArgs("stepwatch --verbose --max-restarts 0 apptainer exec -C image bash launch.sh")...)
	stdin := j.openStdin()
	j.start().awaitOutput(`first step`)
	must(t, stdin.Close())
	j.wantExit(1)
	equal(t, "the summary", h.onlyIncident().Summary, "rank 1 died with SIGKILL")
}

func TestApptainerUnderSrunOnTwoNodes(t *testing.T) {
	h := multiNodeTest(t).withImage()
	h.write("job.py", `
import os, time, stepwatch
attempt = os.environ["STEPWATCH_ATTEMPT"]
for step in range(1, 11):
    stepwatch.beat(10 * int(attempt) + step)
if attempt == "1" and os.uname().nodename == "node2":
    time.sleep(600)
assert attempt != "2" or os.uname().nodename == "node1", "on purpose"
print("done on", os.uname().nodename)`)
	j := h.sbatch("stepwatch srun apptainer exec --containall image python3 job.py")
	h.wantRunSummary("3 attempts; rank-stuck [1] restart; crash [1] restart")
	matches(t, j.stdout.String(),
		`after step 20`, `node2: rank 1 failed with AssertionError: on purpose`, `done on node2`)
}

func TestImageWithoutAShellStillRuns(t *testing.T) {
	h := slowTest(t).withImage()
	h.shell(0, "rm image/bin")
	j := h.run(0, splitArgs("apptainer exec image /usr/bin/echo it runs")...)
	equal(t, "the output", j.stdout.String(), "it runs\n")
	matches(t, j.stderr.String(), `the image has no /bin/sh`)
}

// A container that the job's Python starts may be a sandbox, and one with a mere tool needs nothing of stepwatch.
func TestOtherContainersOfAJobAreLeftAlone(t *testing.T) {
	h := slowTest(t).withImage()
	h.write("job.sh", `
		apptainer exec -C image printenv
		python3 -c 'import os; os.system("apptainer exec -C image sh -c printenv")'`)
	output := h.run(0, "bash", "job.sh").stdout.String()
	equal(t, "the number of containers", strings.Count(output, "\nAPPTAINER_NAME="), 2)
	equal(t, "whether they know of stepwatch", strings.Contains(output, "STEPWATCH_"), false)
}
