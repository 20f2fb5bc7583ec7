package launcher

// Task describes a stepwatch that a launcher has started as one of its tasks.
type Task struct {
	// Launched is false if no launcher has started the process. Index is then 0, and Count 1.
	Launched bool
	// Index is the task's number among the Count tasks that were started together.
	Index, Count int
	// UnderMPI means that the launcher is mpirun or mpiexec.
	UnderMPI bool
	// InSlurmStep means that the launcher is srun, and that the task is not part of an interactive shell.
	InSlurmStep bool
	// StepHasOneNode means that Slurm has put all tasks of the step on this node.
	StepHasOneNode bool
}

// TaskOf reads the variables of the launcher that has started a process, if one has.
func TaskOf(environ []string) Task {
	env := environment(environ)
	task := Task{Count: 1, StepHasOneNode: env.get("SLURM_STEP_NUM_NODES") == "1"}
	for _, variables := range []struct {
		index, count string
		underMPI     bool
	}{
		{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
		{"PMI_RANK", "PMI_SIZE", env.has("MPI_LOCALNRANKS")}, // srun sets the first two too, but only MPICH the third.
		{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false},
	} {
		index, hasIndex := env.number(variables.index)
		count, hasCount := env.number(variables.count)
		if hasIndex && hasCount && index < count {
			task.Launched = true
			task.Index = index
			task.Count = count
			task.UnderMPI = variables.underMPI
			task.InSlurmStep = !variables.underMPI && !inInteractiveSlurmShell(env)
			break
		}
	}
	return task
}

// StepName tells the tasks of one srun or mpirun from those of another that the same script has started.
func StepName(environ []string) string {
	env := environment(environ)
	return env.get("SLURM_STEP_ID") + env.get("PMIX_NAMESPACE")
}

// KubernetesIndex returns the number of a pod in an indexed Kubernetes job.
func KubernetesIndex(environ []string) (index int, found bool) {
	return environment(environ).number("JOB_COMPLETION_INDEX")
}
