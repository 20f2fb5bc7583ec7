package launcher

// This file knows the programs that hand a job to a daemon or a scheduler, and then only wait for it. Killing such a
// program leaves the job running, so a restart would run beside the old job.

import (
	"path/filepath"
	"slices"
	"strings"
)

// Submitit is the name of the library that submits Python functions to Slurm.
const Submitit = "submitit"

var (
	containerClients = []string{"docker", "docker-compose", "podman", "nerdctl"}
	// waitingVerbs are the commands with which such a client waits for a container.
	waitingVerbs = []string{"run", "exec", "start", "attach", "up", "logs", "wait"}
)

// IsContainerClient reports whether a process of this name is the client of a container engine, such as Docker.
func IsContainerClient(processName string) bool {
	return slices.Contains(containerClients, processName)
}

// ContainerClientOf returns the name of the client if a command line is one such as "docker run", and otherwise "".
func ContainerClientOf(args []string) string {
	for i, arg := range args {
		name := filepath.Base(arg)
		if IsContainerClient(name) && slices.ContainsFunc(args[i+1:], oneOf(waitingVerbs...)) {
			return name
		}
		isPrefix := name == "sudo" || IsWrapper(name) || strings.HasPrefix(arg, "-") || strings.Contains(arg, "=")
		if !isPrefix {
			break
		}
	}
	return ""
}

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
