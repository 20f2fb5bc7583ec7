package probes

// Symptoms is what the check of a node needs to know about the failure that came before the check. The
// symptoms decide whether copies between GPUs are tested. With the zero value they are not.
type Symptoms struct {
	// HungOnGPU means that the job was waiting for a GPU or in a collective.
	HungOnGPU bool
	// SuspectCopies means that broken copies between GPUs could explain the failure.
	SuspectCopies bool
}
