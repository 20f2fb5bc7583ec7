package e2e

import (
	"strings"
	"testing"

	"stepwatch/restart/cordon"
)

// cordonedNodes returns the names on the user's list of cordoned nodes, with commas between them.
func (h *home) cordonedNodes() string {
	h.t.Helper()
	return strings.TrimSpace(h.run(0, "nodes", "--exclude-list").stdout.String())
}

func (h *home) wantCordonedNodes(want string) {
	h.t.Helper()
	equal(h.t, "the list of cordoned nodes", h.cordonedNodes(), want)
}

func TestNodeList(t *testing.T) {
	h := quickTest(t)
	// A failed check puts a node on the list. The entry of "gone" expires at once, and the entry of gpu1 never does.
	h.run(75, "--node-name", "gpu2", "--check", `printf 'bad \033[2J'; exit 1`, "true")
	h.run(75, "--node-name", "gpu1", "--cordon-for", "0", "--check", "false", "true")
	h.run(75, "--node-name", "gone", "--cordon-for", "1ns", "--check", "false", "true")
	h.wantCordonedNodes("gpu1,gpu2")
	matches(t, h.run(0, "nodes").stdout.String(),
		`gpu1: since .*, until it is cleared\n`,
		`gpu2: since .*, until 2`,
		`check +.*bad \\x1b\[2J\n +report`)
	entries := decodeStdout[struct{ Nodes []cordon.Entry }](h.run(0, "nodes", "--json")).Nodes
	equal(t, "the evidence", entries[1].Evidence[0].Reason, "check-failed")

	// A job on a listed node gets a warning, which says how to clear the node.
	j := h.run(0, "--node-name", "gpu1", "true")
	matches(t, j.stderr.String(), `warning: gpu1 is on your list.*stepwatch nodes clear gpu1`)
	h.run(0, "nodes", "clear", "gpu1")
	matches(t, h.run(125, "nodes", "clear", "gpu1").stderr.String(), `cannot clear "gpu1": it is not on the list`)

	// A half-written entry does not hide the other entries.
	h.write(".local/state/stepwatch/nodes/torn.json", `{"node": "gp`)
	j = h.run(0, "nodes", "--exclude-list")
	matches(t, j.stdout.String()+j.stderr.String(), `^gpu2\nstepwatch: cannot read .*torn.json`)

	for _, misuse := range []string{"nodes clear", "nodes gpu2", "--cordon on true", "--node-name a,b true"} {
		h.run(125, splitArgs(misuse)...)
	}
}

func TestOneJobCannotCordonMoreThanItsShare(t *testing.T) {
	h := quickTest(t)
	// The check passes before the launch, and fails after the crash, because the job has then created "broken".
	const check = "! rm broken"
	const script = `
		stepwatch beat
		touch broken
		exit 3`
	breakNode := func(node, jobID string) *job {
		return h.start("--node-name", node, "--job-id", jobID, "--max-cordons", "2", "--check", check,
			"sh", "-c", script)
	}
	breakNode("a", "one").wantExit(75)
	breakNode("b", "one").wantExit(75)
	overLimit := breakNode("c", "one").wantExit(3)
	matches(t, overLimit.stderr.String(), `stop: .*not cordoned, since this job has already cordoned a, b`)
	breakNode("d", "two").wantExit(75)
	h.run(0, "nodes", "clear", "a")
	breakNode("c", "one").wantExit(75)
	h.wantCordonedNodes("b,c,d")
}

func TestOnCordon(t *testing.T) {
	t.Parallel()
	t.Run("facts", func(t *testing.T) {
		h := quickTest(t)
		// The check's output reaches the hook as data, so no shell may expand the output.
		const check = `echo '$(touch pwned)'; exit 1`
		const hook = `echo "$STEPWATCH_NODE $STEPWATCH_REASON" >facts; cat >>facts`
		h.run(75, "--node-name", "gpu7", "--check", check, "--on-cordon", hook, "true")
		matches(t, h.read("facts"), `^gpu7 .*failed: \$\(touch pwned\)\n\{.*"action":"cordon"`)
		h.shell(0, "! ls pwned")
	})
	t.Run("deadline", func(t *testing.T) {
		skipIfShort(t)
		j := quickTest(t).run(75, "--probe-timeout", "3", "--check", "false", "--on-cordon", "sleep 600", "true")
		matches(t, j.stderr.String(), `the --on-cordon command did not finish`)
	})
	t.Run("no scheduler", func(t *testing.T) {
		j := quickTest(t).run(75, "--cordon", "drain", "--check", "false", "true")
		matches(t, j.stderr.String(), `only avoided: the job runs under neither`)
	})
}

// requeueScriptHeader makes all starts of all jobs append to the file "log".
const requeueScriptHeader = "#!/bin/sh\n#SBATCH --output=log --open-mode=append\n"

// writeJobThatLosesItsGPU writes the batch script "job.sh", which runs stepwatch with the flags. The job's GPU falls
// off the bus on the bad nodes, and the job succeeds on the others. For a task of an array, a bad node's name is
// followed by the task's number.
func (h *home) writeJobThatLosesItsGPU(flags string, badNodes ...string) {
	for _, node := range badNodes {
		h.write("bad-"+node, "")
	}
	h.write("train.sh", `
		echo "$SLURM_ARRAY_TASK_ID@$(hostname)" >>starts
		[ -e "bad-$(hostname)$SLURM_ARRAY_TASK_ID" ] || exit 0
		stepwatch beat
		echo xid-79 >"fault-$(hostname)"
		sleep 600`)
	h.write("job.sh", requeueScriptHeader+"exec stepwatch "+flags+" sh train.sh\n")
	h.withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
}

// wantStartsOnNodes checks where the job of writeJobThatLosesItsGPU has started. Each start is "TASK@NODE" or "@NODE".
func (h *home) wantStartsOnNodes(want string) {
	h.t.Helper()
	equal(h.t, "the starts", strings.Join(strings.Fields(h.read("starts")), " "), want)
}

func TestSlurmRequeue(t *testing.T) {
	t.Parallel()
	t.Run("keeps the exclusions, and later jobs avoid the node", func(t *testing.T) {
		h := slowTest(t)
		h.writeJobThatLosesItsGPU("--cordon drain", "node1")
		j := h.runInSlurm(3, `
			sbatch --exclude node2 job.sh
			drained
			sbatch job.sh
			drained
			scontrol show job 1
			sinfo -h -o %T`).wantExit(0)
		h.wantStartsOnNodes("@node1 @node3 @node2")
		matches(t, j.stdout.String(), `JobState=COMPLETED`, `ExcNodeList=node(\[1-2\]|2,node1)\n`, `\nidle\n$`)
		matches(t, h.read("log"),
			`cannot drain node1, so it is only avoided`,
			`requeueing job 1,`,
			`this job has left node1: GPU 1: Xid 79`,
			`requeueing job [^1], away from node1`)
		h.wantCordonedNodes("node1")
	})
	t.Run("of the last task of an array", func(t *testing.T) {
		h := slowTest(t)
		h.writeJobThatLosesItsGPU("", "node12") // Only task 2 fails on node1.
		h.runInSlurm(2, `
			sbatch --array 1-2%1 job.sh
			drained`).wantExit(0)
		h.wantStartsOnNodes("1@node1 2@node1 2@node2")
	})
	t.Run("ends at the cap", func(t *testing.T) {
		h := slowTest(t)
		h.writeJobThatLosesItsGPU("--max-cordons 1", "node1", "node2", "node3")
		j := h.runInSlurm(3, `
			sbatch job.sh
			drained
			scontrol show job 1`).wantExit(0)
		h.wantStartsOnNodes("@node1 @node2")
		matches(t, j.stdout.String(), `ExitCode=124:0`)
		h.wantCordonedNodes("node1")
	})
	t.Run("is left out where it would fail or strand the job", func(t *testing.T) {
		h := slowTest(t)
		h.write("job.sh", requeueScriptHeader+`
			stepwatch --check false true
			echo exit $?
			stepwatch nodes clear node1`)
		// Only node1 has the feature "rare".
		j := h.runInSlurm(2, `
			for option in --no-requeue --nodelist=node1 --nodes=2 --constraint=rare; do
				sbatch $option job.sh
				drained
			done
			salloc ./job.sh`).wantExit(0)
		matches(t, h.read("log")+j.stderr.String(), `(?s)`+
			`job 1: .*submit with --requeue\nexit 75.*`+
			`job 2: it asks for node1.*exit 75.*`+
			`job 3: it needs 2 nodes, and partition all would have 1 left\nexit 75.*`+
			`job 4: no other node has what it needs.*exit 75.*`+
			`job \d: only a job from sbatch`)
	})
}

// The check fails on node1 and node2. Its output must not become further arguments of scontrol, and stepwatch must not
// overwrite the reason for which an administrator has drained node2.
func TestSlurmDrain(t *testing.T) {
	h := slowTest(t).withEnv("AS=root")
	h.write("job.sh", `#!/bin/sh
		[ $(hostname) = node2 ] && scontrol update NodeName=node2 State=DRAIN Reason="new fans on Monday"
		exec stepwatch --cordon drain --check 'echo "\"a\" State=RESUME"; [ $(hostname) = node3 ]' true`)
	j := h.runInSlurm(3, `
		sbatch job.sh
		drained
		sinfo -hN -o '%N %T %E'`).wantExit(0)
	matches(t, j.stdout.String(),
		`node1 drained stepwatch: --check .* failed: 'a' State=RESUME\n`+
			`node2 drained new fans on Monday\n`+
			`node3 idle`)
}

// A check fails on four nodes. On node a, the pod lacks the permission to cordon. On node b, the pod may cordon.
// On node c, the same job has reached --max-cordons. On node d, another job uses the administrator's kubeconfig.
func TestKubernetesCordon(t *testing.T) {
	h := slowTest(t)
	j := h.runWithKubernetes(`
		kubectl apply -f ` + example("kubernetes/rbac.yaml") + `
		kubectl create serviceaccount powerless
		kubectl apply --validate=strict -f ` + example("kubernetes/job.yaml") + `
		for node in a b c d; do
			echo '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "'$node'"},
				"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}'
		done | kubectl create -f -
		until kubectl auth can-i create events --as system:serviceaccount:default:stepwatch; do sleep 0.1; done

		# Arguments: the node, and a command that runs stepwatch.
		fail_check_on() {
			NODE_NAME=$1 XDG_STATE_HOME=$PWD/$1 "${@:2}" \
				stepwatch --cordon drain --max-cordons 1 --check false true || echo "exit $?"
		}
		fail_check_on a /run/as-pod powerless
		fail_check_on b /run/as-pod stepwatch
		fail_check_on c /run/as-pod stepwatch
		fail_check_on d env STEPWATCH_JOB_ID=another

		columns='{.metadata.name} {.spec.unschedulable} {.spec.taints[0].key} {.metadata.annotations}'
		kubectl get nodes -o jsonpath='{range .items[*]}'"$columns"'{"\n"}{end}'
		kubectl get events`).wantExit(0)
	matches(t, j.stdout.String(),
		`(exit 75\n){4}`+
			`a  gpu \n`+
			`b true gpu \{"stepwatch/cordon-reason":"stepwatch: --check .* failed"\}\n`+
			`c  gpu \n`+
			`d true gpu`,
		`Warning +StepwatchCordon +node/b +stepwatch: --check`)
	matches(t, j.stderr.String(),
		`cannot drain a, so it is only avoided: .*forbidden`,
		`cordoned b in Kubernetes\n`,
		`cannot drain c, .*--max-cordons is 1`)
}
