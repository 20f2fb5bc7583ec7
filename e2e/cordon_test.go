package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stepwatch/restart/cordon"
)

func (h *home) cordonedNodes() string {
	h.t.Helper()
	return strings.TrimSpace(h.run(0, "nodes", "--exclude-list").stdout.String())
}

func TestNodeList(t *testing.T) {
	h := quickTest(t)
	h.run(75, "--node-name", "gpu2", "--check", `printf 'bad \033[2J'; exit 1`, "true")
	h.run(75, "--node-name", "gpu1", "--cordon-for", "0", "--check", "false", "true")
	h.run(75, "--node-name", "gone", "--cordon-for", "1ns", "--check", "false", "true")
	equal(t, "the list", h.cordonedNodes(), "gpu1,gpu2")
	matches(t, h.run(0, "nodes").stdout.String(), `gpu1: since .*, until it is cleared\n`, `gpu2: since .*, until 2`, `check +.*bad \\x1b\[2J\n +report`)
	entries := decodeStdout[struct{ Nodes []cordon.Entry }](h.run(0, "nodes", "--json")).Nodes
	equal(t, "the evidence", entries[1].Evidence[0].Reason, "check-failed")

	matches(t, h.run(0, "--node-name", "gpu1", "true").stderr.String(), `warning: gpu1 is on your list.*stepwatch nodes clear gpu1`)
	h.run(0, "nodes", "clear", "gpu1")
	matches(t, h.run(125, "nodes", "clear", "gpu1").stderr.String(), `cannot clear "gpu1": it is not on the list`)
	h.write(".local/state/stepwatch/nodes/torn.json", `{"node": "gp`)
	j := h.run(0, "nodes", "--exclude-list")
	matches(t, j.stdout.String()+j.stderr.String(), `^gpu2\nstepwatch: cannot read .*torn.json`)
	for _, bad := range [][]string{{"nodes", "clear"}, {"nodes", "gpu2"}, {"--cordon", "on", "true"}, {"--node-name", "a,b", "true"}} {
		h.run(125, bad...)
	}
}

func TestOneJobCannotCordonMoreThanItsShare(t *testing.T) {
	h := quickTest(t)
	fail := func(code int, node, job string) *job {
		return h.run(code, "--node-name", node, "--job-id", job, "--max-cordons", "2", "--check", "! rm broken", "sh", "-c", "stepwatch beat; touch broken; exit 3")
	}
	fail(75, "a", "one")
	fail(75, "b", "one")
	matches(t, fail(3, "c", "one").stderr.String(), `stop: .*not cordoned, since this job has already cordoned a, b`)
	fail(75, "d", "two")
	h.run(0, "nodes", "clear", "a")
	fail(75, "c", "one")
	equal(t, "the list", h.cordonedNodes(), "b,c,d")
}

func TestOnCordon(t *testing.T) {
	t.Parallel()
	t.Run("facts", func(t *testing.T) {
		h := quickTest(t)
		h.run(75, "--node-name", "gpu7", "--check", `echo '$(touch pwned)'; exit 1`, "--on-cordon", `echo "$STEPWATCH_NODE $STEPWATCH_REASON" >facts; cat >>facts`, "true")
		matches(t, h.read("facts"), `^gpu7 .*failed: \$\(touch pwned\)\n\{.*"action":"cordon"`)
		h.shell(0, "! ls pwned")
	})
	t.Run("deadline", func(t *testing.T) {
		j := quickTest(t).run(75, "--probe-timeout", "3", "--check", "false", "--on-cordon", "sleep 600", "true")
		matches(t, j.stderr.String(), `the --on-cordon command did not finish`)
	})
	t.Run("no scheduler", func(t *testing.T) {
		j := quickTest(t).run(75, "--cordon", "drain", "--check", "false", "true")
		matches(t, j.stderr.String(), `only avoided: the job runs under neither`)
	})
}

// runInCluster runs a command under one of the scripts that start a cluster for it.
func (h *home) runInCluster(script string, command ...string) *job {
	needRoot(h.t)
	path, err := filepath.Abs("../scripts/" + script)
	must(h.t, err)
	j := h.withEnv("SHARED=" + stageDir).command(append([]string{path}, command...)...)
	j.SysProcAttr.Credential = nil
	return j
}

// runInSlurm runs a bash script on a cluster of its own. "drained" waits for the queue to empty, "await"
// for a command to succeed, and "user" runs one as "nobody" in a script that root runs.
func (h *home) runInSlurm(nodes int, script string) *job {
	h.t.Helper()
	needProgram(h.t, "slurmctld")
	const prelude = `
		drained() { while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done; }
		await() { until "$@" &>/dev/null; do sleep 0.1; done; }
		user() { setpriv --reuid nobody --regid nogroup --clear-groups "$@"; }
	`
	return h.withEnv(fmt.Sprint("NODES=", nodes)).runInCluster("with-slurm.sh", "bash", "-ec", prelude+script).start()
}

// batch is a job whose GPU falls off the bus on the nodes for which there is a file "bad-NODE".
func (h *home) batch(flags string, bad ...string) *home {
	for _, node := range bad {
		h.write("bad-"+node, "")
	}
	h.write("train.sh", `
		echo "$SLURM_ARRAY_TASK_ID@$(hostname)" >>starts
		[ -e "bad-$(hostname)$SLURM_ARRAY_TASK_ID" ] || exit 0
		stepwatch beat; echo xid-79 >"fault-$(hostname)"; sleep 600`)
	h.write("job.sh", "#!/bin/sh\n#SBATCH --output=log --open-mode=append\nexec stepwatch "+flags+" sh train.sh\n")
	return h.withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
}

func TestSlurmRequeue(t *testing.T) {
	t.Parallel()
	starts := func(h *home) string { return strings.Join(strings.Fields(h.read("starts")), " ") }
	t.Run("keeps the exclusions, and later jobs avoid the node", func(t *testing.T) {
		h := slowTest(t).batch("--cordon drain", "node1")
		j := h.runInSlurm(3, `sbatch --exclude node2 job.sh; drained; sbatch job.sh; drained; scontrol show job 1; sinfo -h -o %T`).wantExit(0)
		equal(t, "the starts", starts(h), "@node1 @node3 @node2")
		matches(t, j.stdout.String(), `JobState=COMPLETED`, `ExcNodeList=node(\[1-2\]|2,node1)\n`, `\nidle\n$`)
		matches(t, h.read("log"), `cannot drain node1, so it is only avoided`, `requeueing job 1,`, `this job has left node1: GPU 1: Xid 79`, `requeueing job [^1], away from node1`)
		equal(t, "the list", h.cordonedNodes(), "node1")
	})
	t.Run("of the last task of an array", func(t *testing.T) {
		h := slowTest(t).batch("", "node12")
		h.runInSlurm(2, `sbatch --array 1-2%1 job.sh; drained`).wantExit(0)
		equal(t, "the starts", starts(h), "1@node1 2@node1 2@node2")
	})
	t.Run("ends at the cap", func(t *testing.T) {
		h := slowTest(t).batch("--max-cordons 1", "node1", "node2", "node3")
		j := h.runInSlurm(3, `sbatch job.sh; drained; scontrol show job 1`).wantExit(0)
		equal(t, "the starts", starts(h), "@node1 @node2")
		matches(t, j.stdout.String(), `ExitCode=124:0`)
		equal(t, "the list", h.cordonedNodes(), "node1")
	})
	t.Run("is left out where it would fail or strand the job", func(t *testing.T) {
		h := slowTest(t)
		h.write("job.sh", "#!/bin/sh\n#SBATCH --output=log --open-mode=append\nstepwatch --check false true; echo exit $?; stepwatch nodes clear node1\n")
		j := h.runInSlurm(2, `
			for option in --no-requeue --nodelist=node1 --nodes=2 --constraint=rare; do sbatch $option job.sh; drained; done
			salloc ./job.sh`).wantExit(0)
		matches(t, h.read("log")+j.stderr.String(), `(?s)job 1: .*submit with --requeue\nexit 75.*job 2: it asks for node1.*exit 75.*`+
			`job 3: it needs 2 nodes, and partition all would have 1 left\nexit 75.*job 4: no other node has what it needs.*exit 75.*job \d: only a job from sbatch`)
	})
}

func TestSlurmDrain(t *testing.T) {
	h := slowTest(t).withEnv("AS=root")
	h.write("job.sh", `#!/bin/sh
		[ $(hostname) = node2 ] && scontrol update NodeName=node2 State=DRAIN Reason="new fans on Monday"
		exec stepwatch --cordon drain --check 'echo "\"a\" State=RESUME"; [ $(hostname) = node3 ]' true`)
	j := h.runInSlurm(3, `sbatch job.sh; drained; sinfo -hN -o '%N %T %E'`).wantExit(0)
	matches(t, j.stdout.String(), `node1 drained stepwatch: --check .* failed: 'a' State=RESUME\nnode2 drained new fans on Monday\nnode3 idle`)
}

// runWithKubernetes runs a bash script beside an API server of its own.
func (h *home) runWithKubernetes(script string) *job {
	h.t.Helper()
	_, err := os.Stat(toolsDir + "/kubernetes/bin/kube-apiserver")
	need(h.t, err == nil, "kube-apiserver; see scripts/tools.sh")
	return h.prependPath(toolsDir+"/kubernetes/bin").runInCluster("with-kubernetes.sh", "bash", "-ec", script).start()
}

func TestKubernetesCordon(t *testing.T) {
	h := slowTest(t)
	j := h.runWithKubernetes(`
		kubectl apply -f ` + example("kubernetes/rbac.yaml") + `; kubectl create serviceaccount powerless
		kubectl apply --validate=strict -f ` + example("kubernetes/job.yaml") + `
		for n in a b c d; do
			echo '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "'$n'"}, "spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}'
		done | kubectl create -f -
		until kubectl auth can-i create events --as system:serviceaccount:default:stepwatch; do sleep 0.1; done
		fail() { NODE_NAME=$1 XDG_STATE_HOME=$PWD/$1 "${@:2}" stepwatch --cordon drain --max-cordons 1 --check false true || echo "exit $?"; }
		fail a /run/as-pod powerless
		fail b /run/as-pod stepwatch
		fail c /run/as-pod stepwatch
		fail d env STEPWATCH_JOB_ID=another
		kubectl get nodes -o jsonpath='{range .items[*]}{.metadata.name} {.spec.unschedulable} {.spec.taints[0].key} {.metadata.annotations}{"\n"}{end}'
		kubectl get events`).wantExit(0)
	matches(t, j.stdout.String(), `(exit 75\n){4}a  gpu \nb true gpu \{"stepwatch/cordon-reason":"stepwatch: --check .* failed"\}\nc  gpu \nd true gpu`,
		`Warning +StepwatchCordon +node/b +stepwatch: --check`)
	matches(t, j.stderr.String(), `cannot drain a, so it is only avoided: .*forbidden`, `cordoned b in Kubernetes\n`, `cannot drain c, .*--max-cordons is 1`)
}
