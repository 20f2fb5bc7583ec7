package launcher

import "strconv"

// StandbyHostFlag marks a stepwatch that only keeps its node's standby for --warm-restart. Its value is the job's key.
const StandbyHostFlag = "standby-host"

// Script is a script for /bin/sh, with its arguments.
type Script struct {
	Script string
	Args   []string
}

// standbyStepScript runs its arguments once on each node of the job, with all of the job's CPUs and GPUs there.
//
// Before Slurm 22.05, a step with --overlap still blocks the steps without that option, so it would block the job.
const standbyStepScript = `srun=$1; nodes=$2; shift 2
case $("$srun" --version) in *" "1[0-9].*|*" "2[01].*) echo "it needs Slurm 22.05 or later" >&2; exit 1;; esac
unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_NTASKS_PER_GPU SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK \
  SLURM_GPU_BIND SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_DISTRIBUTION SLURM_HOSTFILE SLURM_EXACT SLURM_EXCLUSIVE
exec "$srun" --overlap --whole --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --cpu-bind=none --mpi=none \
  --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL --input=all --job-name=stepwatch-standby --quiet "$@"`

// StandbyStep returns the Slurm step that keeps the standbys of a command's tasks. needed is false unless the command
// is an srun with agents, within an allocation and without a container.
func StandbyStep(command Command, key string) (step Script, needed bool) {
	c, runsSrun := command.(srunCommand)
	if !runsSrun || !c.Traits().TasksHaveAgents || c.line.mayUseContainer() || c.host.Stepwatch == "" {
		return Script{}, false
	}
	nodes, isAllocated := environment(c.host.Environ).number("SLURM_JOB_NUM_NODES")
	args := []string{c.line.args[0], strconv.Itoa(nodes), c.host.Stepwatch, "run", "--" + StandbyHostFlag, key}
	return Script{Script: standbyStepScript, Args: args}, isAllocated
}
