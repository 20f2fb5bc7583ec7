package diagnose

// Visibility says what stepwatch can see of an attempt, and do to it. It is stored in evidence files.
type Visibility struct {
	// IsTraining means that a process has loaded PyTorch or JAX. Any other job is a plain command until it makes a
	// step.
	IsTraining bool `json:"is_training,omitempty"`
	// StepsUnknown means that the job may be making steps which nothing counts.
	StepsUnknown bool `json:"steps_unknown,omitempty"`
	// InTrainingLoop means that a look has found a rank of such a job in its training loop.
	InTrainingLoop bool `json:"in_training_loop,omitempty"`
	// DetachedBy names the program, such as docker, that has had the ranks started outside stepwatch's process tree. A
	// kill would not end those ranks. It is empty if the ranks can be killed.
	DetachedBy string `json:"detached_by,omitempty"`
}

// Merge combines what two nodes see.
func (v Visibility) Merge(other Visibility) Visibility {
	v.IsTraining = v.IsTraining || other.IsTraining
	v.StepsUnknown = v.StepsUnknown || other.StepsUnknown
	v.InTrainingLoop = v.InTrainingLoop || other.InTrainingLoop
	if v.DetachedBy == "" {
		v.DetachedBy = other.DetachedBy
	}
	return v
}

// Detached explains the stall of a job whose ranks another program has had started out of sight.
func Detached(program string) Diagnosis {
	summary := "the ranks that " + program + " has started are out of sight"
	return Diagnosis{Cause: Unknown, Summary: summary, Culprits: []int{}, Groups: []Group{}}
}

// Unstarted explains an attempt whose command could not be started.
func Unstarted(problem string) Diagnosis {
	return Diagnosis{Cause: Crash, Summary: problem, Error: problem, Culprits: []int{}, Groups: []Group{}}
}
