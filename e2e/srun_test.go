package e2e

import (
	"strings"
	"testing"
)

// spankPluginSource is a SPANK plugin that gives srun the option --site-switch.
const spankPluginSource = `
#include <stddef.h>
const char plugin_name[] = "site";
const char plugin_type[] = "spank";
const unsigned int plugin_version = VERSION;
struct option {
	const char *name, *arginfo, *usage;
	int has_arg, val;
	void *callback;
} spank_options[] = {{"site-switch", NULL, "does nothing", 0, 0, NULL}, {NULL}};
int slurm_spank_init(void) { return 0; }
`

// compileSpankPlugin returns the lines with which a script of runInSlurm, run as root, installs a plugin.
func compileSpankPlugin(source string) string {
	return `
		IFS=' .' read -r _ major minor micro < <(srun --version)
		cc -shared -fPIC -DVERSION=$((major << 16 | 10#$minor << 8 | micro)) -o plugin.so ` + source + `
		echo "optional $PWD/plugin.so" >/run/plugstack.conf`
}

// stepwatch puts an agent around each of srun's tasks, without changing the task's name, arguments or exported
// functions. Where stepwatch cannot do so, it warns and lets srun run unchanged. The task prints its parent's name,
// which is sw-keeper under an agent, and slurmstepd without one.
func TestSrunRunsTheSameTasksUnderStepwatch(t *testing.T) {
	h := multiNodeTest(t).withEnv("AS=root")
	h.write("site.c", spankPluginSource)
	h.write("task", `#!/bin/bash
echo "$SLURM_JOB_NAME: $* $(greet) under $(cat /proc/$PPID/comm)"
`)
	h.write("prolog", `#!/bin/sh
		echo "not a program here" >broken
		chmod +x broken
		mv broken unusable`)
	j := h.runInSlurm(1, compileSpankPlugin("site.c")+`
		greet() { echo hello; }
		export -f greet

		# stepwatch knows these options.
		as_nobody stepwatch srun --resv-ports=0 --whole -lu task 1 2
		# After an unknown option, stepwatch cannot tell where the task's command starts.
		as_nobody stepwatch srun --site-switch ./task 3 4
		# The warning suggests this form.
		as_nobody stepwatch srun --site-switch stepwatch ./task 5 6

		# The prolog replaces this copy of stepwatch with a file that the task cannot run.
		cp "$(command -v stepwatch)" unusable
		as_nobody ./unusable srun --task-prolog "$PWD/prolog" ./task 7 8`).wantExit(0)
	matches(t, j.stdout.String(),
		`0: task: 1 2 hello under sw-keeper\n`,
		`task: 3 4 hello under slurmstepd\n`,
		`5 6 hello under sw-keeper\n`,
		`task: 7 8 hello under slurmstepd\n`)
	matches(t, j.stderr.String(),
		`srun runs unchanged, .* --site-switch .*write stepwatch before`,
		`the tasks cannot run .*unusable`)
	equal(t, "the number of warnings", strings.Count(j.stderr.String(), "stepwatch: warning"), 2)
}

// awaitAgentOnNode2 is a line for runInSlurm. It waits until the agent on node2 has joined the leader.
const awaitAgentOnNode2 = `
	until as_nobody stepwatch dump --json 2>/dev/null | grep -w node2 >/dev/null; do sleep 0.1; done`

func TestKilledAgentUnderSrunIsRestarted(t *testing.T) {
	h := multiNodeTest(t).withEnv("AS=root", "STEPWATCH_TIMEOUT=120")
	const nodes, ranks = 2, 2
	h.runLockstepInSlurm(nodes, ranks, `
		as_nobody sbatch --nodes 2 --output log --wrap "exec stepwatch srun $train"
		await_steps 1
		`+awaitAgentOnNode2+`
		/run/on node2 sh -c 'kill -KILL $(pgrep -x sw-agent)'
		await_steps 2
		touch done
		drained`)
	matches(t, h.read("log"), `node-lost: stepwatch was killed on node2`)
	h.wantRunSummary("2 attempts; node-lost [1] restart")
	h.wantCordonedNodes("")
}

// The agent on node2 is first stopped and later killed, so the leader has already lost touch when the agent dies. The
// exit of srun shows that nothing is left on node2. The job is therefore restarted, and node2 is not cordoned.
func TestExitOfSrunConfirmsThatASilentAgentHasGone(t *testing.T) {
	h := multiNodeTest(t).withEnv("AS=root", "STEPWATCH_TIMEOUT=120")
	h.writeSleeperJob(0, 1)
	h.write("batch.sh", `#!/bin/sh
		exec stepwatch --progress-regex 'step (\d+)' srun sh -c 'RANK=$SLURM_PROCID bash job.sh'`)
	h.runInSlurm(2, `
		as_nobody sbatch --nodes 2 --output log batch.sh
		`+awaitAgentOnNode2+`
		await grep 'step 3' log
		/run/on node2 sh -c 'kill -STOP $(pgrep -x sw-agent)'
		await grep 'no answer from node2' log
		touch done-0
		await grep 'end 1 0' notes
		/run/on node2 sh -c 'kill -KILL $(pgrep -x sw-agent)'
		await grep 'start 2 1' notes
		touch done-1
		drained`).wantExit(0)
	equal(t, "the exit code", *h.latestRun().ExitCode, 0)
	h.wantCordonedNodes("")
}
