package e2e

// These tests run real Slurm with a stand-in for pyxis, which is testdata/pyxis/plugin.c.

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// pyxisTest prepares a home with the stand-in's source, an image in "image", and an empty folder "data".
func pyxisTest(t *testing.T) *home {
	t.Helper()
	h := multiNodeTest(t).withEnv("AS=root")
	needProgram(t, "/usr/bin/python3")
	must(t, os.CopyFS(h.path("pyxis"), os.DirFS("testdata/pyxis")))
	must(t, os.CopyFS(h.path("image/opt/lib"), os.DirFS("testdata/stub_torch")))
	h.write("image/opt/lib/imagelib.py", `NAME = "imagelib"`)
	h.write("image/opt/train.py", h.read("pyxis/train.py"))
	h.write("image/environment", "PATH=/usr/bin:/bin\nPYTHONPATH=/opt/lib\n")
	for _, name := range []string{"bin", "lib", "lib64"} {
		must(t, os.Symlink("usr/"+name, h.path("image/"+name)))
	}
	must(t, os.Mkdir(h.path("data"), 0o755))
	return h
}

// runWithPyxis runs a script as "nobody" in an allocation of two nodes. $image is the option that names the image.
func (h *home) runWithPyxis(script string) *job {
	h.t.Helper()
	h.write("script.sh", "image=--container-image=$PWD/image\n"+script)
	return h.runInSlurm(2, compileSpankPlugin("pyxis/plugin.c")+`
		chown -R nobody image data
		as_nobody salloc --quiet --nodes 2 bash -e script.sh`).wantExit(0)
}

// wantCleanImage checks that the image's root has only what the test has put there, and the mount points.
func (h *home) wantCleanImage() {
	h.t.Helper()
	entries, err := os.ReadDir(h.path("image"))
	must(h.t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	const want = ".lock bin data dev environment etc lib lib64 opt proc sys tmp usr var"
	equal(h.t, "the image's root", strings.Join(names, " "), want)
	left, _ := filepath.Glob(h.path("image/var/*/*"))
	equal(h.t, "what is left below /var", strings.Join(left, " "), "")
}

// The container sees neither stepwatch, nor the rules, nor the run directory, nor the file that the check looks for.
// The job prints no steps, so those can only come from the hook.
func TestAJobInPyxisContainersIsDiagnosedAndRestarted(t *testing.T) {
	h := pyxisTest(t)
	h.write("site.rules", "error retry the second attempt crashes\n")
	j := h.runWithPyxis(`
		stepwatch --timeout 2 --backoff 0 --dir records --rules site.rules --check "test -e $PWD/site.rules" \
			srun --kill-on-bad-exit $image --container-mounts "$PWD/data:/data" python3 /opt/train.py`)

	run := h.latestRun()
	equal(t, "the number of attempts", len(run.Attempts), 3)
	if len(run.Incidents) != 2 {
		t.Fatalf("there are %d incidents, want 2", len(run.Incidents))
	}
	equal(t, "whether the hang has a step", run.Incidents[0].Step != nil, true)
	equal(t, "the cause of the crash", string(run.Incidents[1].Cause), "crash")
	matches(t, j.stderr.String(),
		`load_batch \(train.py:\d+\)`, `node2: warning: --check .* container, so it is ignored`)
	equal(t, "whether the rules are missed", strings.Contains(j.stderr.String(), "cannot read the rules"), false)
	for _, rank := range []string{"0", "1"} {
		equal(t, "what rank "+rank+" has seen", h.read("data/seen-3-"+rank), "imagelib False")
	}
	h.wantCordonedNodes("")
	h.wantCleanImage()
}

// Each task prints its case, its node, the user's file, and its parent's name. That name is sw-keeper under an agent.
func TestPyxisTasksRunWithOrWithoutAnAgent(t *testing.T) {
	h := pyxisTest(t)
	h.write("data/file", "mine")
	h.write("image/opt/task", `#!/bin/sh
		echo "$1 $SLURMD_NODENAME $(cat /data/file) $(cat /proc/$PPID/comm)"`)
	h.write("prolog", `#!/bin/sh
		echo "not a program here" >broken
		chmod +x broken
		mv broken unusable`)
	h.write("many.rules", strings.Repeat("error retry a line that the job never prints\n", 1000))
	j := h.runWithPyxis(`
		mounts=$PWD/data:/data
		stepwatch srun $image --container-mounts=/usr:/unused --container-mounts=$mounts /opt/task repeated
		PYXIS_CONTAINER_IMAGE=$PWD/image PYXIS_CONTAINER_MOUNTS=$mounts stepwatch srun /opt/task variables

		export PYXIS_CONTAINER_MOUNTS=$mounts
		stepwatch srun $image --container-remap-root /opt/task root
		stepwatch srun $image stepwatch /opt/task written

		# These rules are too many to be sent, and the container does not see the file.
		stepwatch --rules many.rules srun --nodes 1 --ntasks 1 $image /opt/task rules

		# Each node has a /tmp of its own.
		cp "$(command -v stepwatch)" /tmp/stepwatch
		/tmp/stepwatch srun $image /opt/task missing
		rm /tmp/stepwatch

		cp "$(command -v stepwatch)" a,b
		./a,b srun $image /opt/task comma

		# The prolog replaces this copy with a file that cannot run, as a binary cannot under an old glibc.
		cp "$(command -v stepwatch)" unusable
		./unusable srun --nodes 1 --ntasks 1 --prolog "$PWD/prolog" $image /opt/task unusable`)

	for _, name := range []string{"repeated", "variables", "root", "written"} {
		matches(t, j.stdout.String(), name+` node1 mine sw-keeper\n`, name+` node2 mine sw-keeper\n`)
	}
	matches(t, j.stdout.String(),
		`rules node\d mine sw-keeper\n`,
		`missing node1 mine sw-keeper\n`,
		`missing node2 mine slurmstepd\n`,
		`comma node2 mine slurmstepd\n`,
		`unusable node\d mine slurmstepd\n`)
	matches(t, j.stderr.String(),
		`warning: cannot read the rules in many.rules: .*runs without those rules`,
		`the tasks cannot find .*/a,b, .*a path without spaces, commas`,
		`the tasks cannot run .*/unusable, .*glibc`)
	h.wantCleanImage()
}

func TestAgentsGetTheLeadersRulesWithoutTheFile(t *testing.T) {
	h := quickTest(t)
	h.write("site.rules", "progress step ^lap (\\d+)\n")
	// The script stands in for a launcher. Only the agent sees the job's output, and the file is gone before it starts.
	h.write("launch.sh", `#!/bin/sh
		rm site.rules
		SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 stepwatch sh -c 'echo lap 7; until [ -e done ]; do sleep 0.1; done' >out`)
	j := h.withEnv("STEPWATCH_RULES=site.rules").start("./launch.sh")
	eventually(t, "the agent's step", func() bool {
		status := h.command("sh", "-c", "stepwatch status --json || true").start().wantExit(0)
		return strings.Contains(status.stdout.String(), `"step": 7`)
	})
	h.write("done", "")
	equal(t, "the messages", j.wantExit(0).stderr.String(), "")
}
