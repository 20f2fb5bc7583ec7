package launcher

// This file knows the clients of container engines, which hand a job to a daemon and then only wait for it. Killing
// such a client leaves the job running, so a restart would run beside the old job.

import (
	"path/filepath"
	"slices"
	"strings"
)

// RemedyForContainerClient tells the user of the form in which stepwatch can kill and restart a job in a container.
const RemedyForContainerClient = "make stepwatch the container's entry point: " +
	"docker run --entrypoint stepwatch ... IMAGE COMMAND"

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
