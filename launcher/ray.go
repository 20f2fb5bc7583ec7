package launcher

import (
	"slices"
	"strings"
)

// Ray's driver is the user's script. It sends tasks to workers, of which an actor is one kind. The workers of a node
// are the children of that node's raylet, and all nodes connect to one gcs_server.

var ray = launcher{
	hasName:    func(name string) bool { return name == "ray" || IsRayDaemon(name) },
	neverARank: true,
}

// IsRaylet reports whether a process of this name starts the Ray workers of its node.
func IsRaylet(processName string) bool { return processName == "raylet" }

// IsRayHead reports whether a process of this name is the one to which all nodes of a Ray cluster connect.
func IsRayHead(processName string) bool { return processName == "gcs_server" }

// IsRayDaemon reports whether a process of this name is one of Ray's services, which never run the job's code.
func IsRayDaemon(processName string) bool {
	return IsRaylet(processName) || IsRayHead(processName) || processName == "ray::DashboardA" ||
		strings.HasPrefix(processName, "ray-dashboard")
}

// IsRayInstaller recognises the service that fetches the files and packages of a runtime environment. Unlike a daemon,
// it is busy only while the job waits for it.
func IsRayInstaller(processName string) bool { return processName == "ray::RuntimeEnv" }

// IsRayWorker reports whether a process runs Ray's tasks, given its name and that of its parent.
func IsRayWorker(processName, parentName string) bool {
	return IsRaylet(parentName) && !IsRayDaemon(processName) && !IsRayInstaller(processName)
}

// rayDaemonScripts are parts of the paths of the services whose processes are named python.
var rayDaemonScripts = []string{"/ray/dashboard/", "/ray/autoscaler/", "/ray/_private/log_monitor.py"}

// IsRayDaemonScript reports whether a Python program that begins in this file is one of Ray's services.
func IsRayDaemonScript(file string) bool {
	return slices.ContainsFunc(rayDaemonScripts, func(part string) bool { return strings.Contains(file, part) })
}
