package launcher

// This file reads the variables that Slurm gives to a job and its tasks. srun.go has srun's command line.

import (
	"fmt"
	"strconv"
	"strings"
)

// InSlurmJob reports whether a process belongs to a Slurm job.
func InSlurmJob(environ []string) bool { return environment(environ).has("SLURM_JOB_ID") }

// SlurmStepKey is the same for all tasks of one Slurm step. It differs for the job's other steps, and after a requeue.
func SlurmStepKey(environ []string) string {
	env := environment(environ)
	return "step-" + env.get("SLURM_STEP_ID") + "-" + env.get("SLURM_RESTART_COUNT")
}

// SlurmStepSpansNodes reports whether a process is a task of a Slurm step that has tasks on other nodes.
func SlurmStepSpansNodes(environ []string) bool {
	env := environment(environ)
	nodes, _ := strconv.Atoi(env.get("SLURM_STEP_NUM_NODES"))
	return nodes > 1 && !inInteractiveSlurmShell(env)
}

// SlurmTasksOnNode returns how many tasks a process's Slurm step has on the process's node, or 0.
func SlurmTasksOnNode(environ []string) int {
	env := environment(environ)
	node, _ := strconv.Atoi(env.get("SLURM_NODEID"))
	// A list such as "8(x3),4" means 8 tasks on each of three nodes, and 4 on the fourth.
	for entry := range strings.SplitSeq(env.get("SLURM_STEP_TASKS_PER_NODE"), ",") {
		tasks := 0
		nodes := 1
		_, _ = fmt.Sscanf(entry, "%d(x%d)", &tasks, &nodes)
		if node < nodes {
			return tasks
		}
		node -= nodes
	}
	return 0
}

// inInteractiveSlurmShell is true under "srun --pty bash". Commands typed there inherit the step's variables, but
// run on one node only.
func inInteractiveSlurmShell(env environment) bool { return env.has("SLURM_PTY_PORT") }

// slurmMaySpanNodes reports whether Slurm may start a command's processes on nodes other than this one.
func slurmMaySpanNodes(args []string, env environment) bool {
	nodes, allocated := env.number("SLURM_JOB_NUM_NODES")
	if !allocated {
		return isSrun(args[0])
	}
	onLoginNode := !env.has("SLURMD_NODENAME")
	return nodes > 1 || onLoginNode
}

// StartsRanksOutsideSlurm reports whether a process of this name starts ranks that Slurm may know nothing of, as ssh
// does.
func StartsRanksOutsideSlurm(processName string) bool { return remoteShells.hasName(processName) }

// SlurmMemoryLimit returns the bytes of memory that a Slurm job has been given on this node, if it has a limit.
func SlurmMemoryLimit(environ []string) (bytes int64, isLimited bool) {
	env := environment(environ)
	mebibytes, _ := env.number("SLURM_MEM_PER_NODE")
	if mebibytes == 0 {
		perCPU, _ := env.number("SLURM_MEM_PER_CPU")
		cpus, _ := env.number("SLURM_CPUS_ON_NODE")
		mebibytes = perCPU * cpus
	}
	return int64(mebibytes) << 20, mebibytes > 0
}
