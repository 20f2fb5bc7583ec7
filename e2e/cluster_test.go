package e2e

// These helpers run a test on a real Slurm cluster, or beside a real Kubernetes API server. Each test gets a cluster
// of its own, in namespaces.

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// clusterScript returns the absolute path of a script that starts a cluster, such as "with-slurm.sh".
func (h *home) clusterScript(name string) string {
	path, err := filepath.Abs("../scripts/" + name)
	must(h.t, err)
	return path
}

// clusterCommand prepares a command that starts a cluster. The command runs as root, and all nodes see stageDir.
func (h *home) clusterCommand(command ...string) *job {
	needRoot(h.t)
	j := h.withEnv("SHARED=" + stageDir).command(command...)
	j.SysProcAttr.Credential = nil
	return j
}

// slurmCommand prepares a command that runs on node1 of a Slurm cluster. scripts/with-slurm.sh lists the variables that
// configure the cluster.
func (h *home) slurmCommand(command ...string) *job {
	h.t.Helper()
	needProgram(h.t, "slurmctld")
	return h.clusterCommand(append([]string{h.clusterScript("with-slurm.sh")}, command...)...)
}

// slurmShellFunctions are available to every script that runInSlurm runs.
const slurmShellFunctions = `
	# Waits until the queue is empty.
	drained() {
		while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
	}
	# Repeats a command until the command succeeds.
	await() {
		until "$@" &>/dev/null; do sleep 0.1; done
	}
	# Runs a command as "nobody", in a script that root runs.
	as_nobody() {
		setpriv --reuid nobody --regid nogroup --clear-groups "$@"
	}
`

// runInSlurm starts a bash script on node1 of a Slurm cluster. The script ends at the first command that fails.
func (h *home) runInSlurm(nodes int, script string) *job {
	h.t.Helper()
	return h.withEnv(fmt.Sprint("NODES=", nodes)).slurmCommand("bash", "-ec", slurmShellFunctions+script).start()
}

// sbatch runs a batch script to its end on both nodes of a Slurm cluster. The result's stdout holds the job's log.
func (h *home) sbatch(script string) *job {
	h.t.Helper()
	h.write("job.sh", "#!/bin/bash\n"+script)
	return h.runInSlurm(2, `
		sbatch --nodes 2 --output log job.sh
		drained
		cat log`).wantExit(0)
}

// multiNodeTest prepares a home for jobs that span the nodes of a Slurm cluster. Each node has a /tmp of its own.
func multiNodeTest(t *testing.T) *home {
	t.Helper()
	return slowTest(t).withOlderTorch().withEnv(
		"TMPDIR=/tmp", "GLOO_SOCKET_IFNAME=eth0", "STEPWATCH_TIMEOUT=5", "STEPWATCH_STARTUP_TIMEOUT=120")
}

// runWithKubernetes starts a bash script beside an API server. The script ends at the first command that fails.
func (h *home) runWithKubernetes(script string) *job {
	h.t.Helper()
	_, err := os.Stat(toolsDir + "/kubernetes/bin/kube-apiserver")
	need(h.t, err == nil, "kube-apiserver; see scripts/tools.sh")
	h.prependPath(toolsDir + "/kubernetes/bin")
	return h.clusterCommand(h.clusterScript("with-kubernetes.sh"), "bash", "-ec", script).start()
}
