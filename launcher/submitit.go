package launcher

// This file knows submitit, whose driver submits Python functions to Slurm, and then only waits for them.

import (
	"slices"
	"strings"
)

// Submitit is the name by which messages call submitit.
const Submitit = "submitit"

// WaitsForSubmittedJob reports whether a Python frame is one in which a driver of submitit waits for its jobs.
func WaitsForSubmittedJob(function, file string) bool {
	return function == "wait" && strings.HasSuffix(file, "submitit/core/core.py") ||
		(function == "as_completed" || function == "monitor_jobs") && strings.HasSuffix(file, "submitit/helpers.py")
}

// IsSubmititTask reports whether a command line is the one with which submitit runs a submitted function.
func IsSubmititTask(args []string) bool { return slices.Contains(args, "submitit.core._submit") }

// IsSubmititTaskSource reports whether a Python file is the main program of such a task.
func IsSubmititTaskSource(file string) bool {
	return strings.HasSuffix(file, "submitit/core/_submit.py")
}
