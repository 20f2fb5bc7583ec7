package node

import "stepwatch/internal/proc"

// Prepare must succeed before a job is started. The error names a resource limit that is too low.
func Prepare() error { return proc.PrepareSupervisor() }
