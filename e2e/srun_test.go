package e2e

import (
	"strings"
	"testing"
)

// siteSwitch is a SPANK plugin that gives srun the option --site-switch.
const siteSwitch = `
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

func TestSrunRunsTheSameTasksUnderStepwatch(t *testing.T) {
	h := multiNodeTest(t).withEnv("AS=root")
	h.write("site.c", siteSwitch)
	h.write("task", `#!/bin/bash
echo "$SLURM_JOB_NAME: $* $(greet) under $(cat /proc/$PPID/comm)"
`)
	j := h.runInSlurm(1, `
		IFS=' .' read -r _ major minor micro < <(srun --version)
		cc -shared -fPIC -DVERSION=$((major << 16 | 10#$minor << 8 | micro)) -o site.so site.c
		echo "optional $PWD/site.so" >/run/plugstack.conf
		greet() { echo hello; }
		export -f greet

		user stepwatch srun --resv-ports=0 --whole -lu task 1 2
		user stepwatch srun --site-switch ./task 3 4
		user stepwatch srun --site-switch stepwatch ./task 5 6

		cp "$(command -v stepwatch)" unusable
		printf '#!/bin/sh\necho "not a program here" >broken; chmod +x broken; mv broken unusable\n' >prolog
		chmod +x prolog
		user ./unusable srun --task-prolog "$PWD/prolog" ./task 7 8`).wantExit(0)
	matches(t, j.stdout.String(), `0: task: 1 2 hello under sw-keeper\n`, `task: 3 4 hello under slurmstepd\n`,
		`5 6 hello under sw-keeper\n`, `task: 7 8 hello under slurmstepd\n`)
	matches(t, j.stderr.String(), `srun runs unchanged, .* --site-switch .*write stepwatch before`, `the tasks cannot run .*unusable`)
	equal(t, "the warnings", strings.Count(j.stderr.String(), "stepwatch: warning"), 2)
}

func TestKilledAgentUnderSrunIsRestarted(t *testing.T) {
	h := multiNodeTest(t).withEnv("AS=root", "STEPWATCH_TIMEOUT=120")
	train, stepping := h.withLockstep(2)
	h.runInSlurm(2, stepping+`user sbatch --nodes 2 --output log --wrap 'exec stepwatch srun `+train+`'
		stepping 1
		await sh -c 'setpriv --reuid nobody --regid nogroup --clear-groups stepwatch dump --json | grep -w node2'
		/run/on node2 sh -c 'kill -KILL $(pgrep -x sw-agent)'
		stepping 2
		touch done
		drained`).wantExit(0)
	matches(t, h.read("log"), `node-lost: stepwatch was killed on node2`)
	h.wantRunSummary("2 attempts; node-lost [1] restart")
	equal(t, "the list", h.cordonedNodes(), "")
}

func TestExitOfSrunConfirmsThatASilentAgentHasGone(t *testing.T) {
	h := multiNodeTest(t).withEnv("AS=root", "STEPWATCH_TIMEOUT=120")
	h.withSleeper(0, 1)
	h.runInSlurm(2, `user sbatch --nodes 2 --output log --wrap "exec stepwatch --progress-regex 'step (\d+)' srun sh -c 'RANK=\$SLURM_PROCID bash job.sh'"
		await sh -c 'setpriv --reuid nobody --regid nogroup --clear-groups stepwatch dump --json | grep -w node2'
		await grep 'step 3' log
		/run/on node2 sh -c 'kill -STOP $(pgrep -x sw-agent)'
		await grep 'no word from node2' log
		touch done-0
		await grep 'end 1 0' notes
		/run/on node2 sh -c 'kill -KILL $(pgrep -x sw-agent)'
		await grep 'start 2 1' notes
		touch done-1
		drained`).wantExit(0)
	equal(t, "the exit code", *h.latestRun().ExitCode, 0)
	equal(t, "the list", h.cordonedNodes(), "")
}
