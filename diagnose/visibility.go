package diagnose

// Visibility says what stepwatch can see of an attempt, and do to it. It is stored in evidence files.
type Visibility struct {
	// HasFramework means that a process has loaded PyTorch or JAX. Any other job is a plain command until it makes a
	// step.
	HasFramework bool `json:"has_framework,omitempty"`
	// StepsUnknown means that the job may be making steps which nothing counts.
	StepsUnknown bool `json:"steps_unknown,omitempty"`
	// InTrainingLoop means that a look has found a rank of such a job in its training loop.
	InTrainingLoop bool `json:"in_training_loop,omitempty"`
	// ExternalLauncher names the program, such as docker, whose ranks run outside stepwatch's process tree. A
	// kill would not end those ranks. It is empty if the ranks can be killed.
	ExternalLauncher string `json:"external_launcher,omitempty"`
}

// Merge combines what two nodes see.
func (v Visibility) Merge(other Visibility) Visibility {
	v.HasFramework = v.HasFramework || other.HasFramework
	v.StepsUnknown = v.StepsUnknown || other.StepsUnknown
	v.InTrainingLoop = v.InTrainingLoop || other.InTrainingLoop
	if v.ExternalLauncher == "" {
		v.ExternalLauncher = other.ExternalLauncher
	}
	return v
}

// ExplainUnseenRanks explains the stall of a job whose ranks run outside stepwatch's process tree.
func ExplainUnseenRanks(program string) Diagnosis {
	summary := "the ranks that " + program + " has started are out of sight"
	return Diagnosis{Cause: Unknown, Summary: summary, Culprits: []int{}, Groups: []Group{}}
}
