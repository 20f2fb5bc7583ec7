package launcher

import (
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// Ray's driver is the user's script. It sends tasks to workers, of which an actor is one kind. The workers of a node
// are the children of that node's raylet, and one gcs_server holds the whole cluster together.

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

// rayDaemonScripts are parts of the paths of the services that go by the name of Python.
var rayDaemonScripts = []string{"/ray/dashboard/", "/ray/autoscaler/", "/ray/_private/log_monitor.py"}

// IsRayDaemonScript reports whether a Python program that begins in this file is one of Ray's services.
func IsRayDaemonScript(file string) bool {
	return slices.ContainsFunc(rayDaemonScripts, func(part string) bool { return strings.Contains(file, part) })
}

// RayWorker is a worker as one of Ray's errors names it.
type RayWorker struct {
	// Name is the actor's class or the task's function, as in "Trainer" or "Trainer.step".
	Name string `json:"name,omitempty"`
	PID  int    `json:"pid,omitempty"`
}

var rayTaskHeading = lazy.Compile(`ray::([\w.]+)\(\) \(pid=(\d+)`)

// ParseRayTaskError reads the first line of an exception that carries the exception of a worker.
func ParseRayTaskError(line string) RayWorker {
	if !strings.Contains(line, "ray::") {
		return RayWorker{}
	}
	match := rayTaskHeading().FindStringSubmatch(line)
	if match == nil {
		return RayWorker{}
	}
	return RayWorker{Name: match[1], PID: max(numberOrNone(match[2]), 0)}
}

// RayTrainWorker is the name of the workers of Ray Train.
const RayTrainWorker = "RayTrainWorker"

var rayTrainHeading = lazy.Compile(`^\[Rank [\d, ]+ Error Snippet\]:$`)

// IsRayTrainHeading reports whether a line begins the error of some ranks, in the exception of Ray Train's driver.
func IsRayTrainHeading(line string) bool {
	return strings.HasSuffix(line, "Snippet]:") && rayTrainHeading.Matches(line)
}

// WithoutRayRepeatCount cuts off the note with which Ray's driver sums up similar lines of its workers.
func WithoutRayRepeatCount(line string) string {
	before, after, found := strings.Cut(line, " [repeated ")
	if found && strings.Contains(after, "x across cluster]") {
		return before
	}
	return line
}

// ReportsActorDeath reports whether an error says that the process of an actor has ended without an exception.
func ReportsActorDeath(text string) bool {
	return strings.Contains(text, "The actor died unexpectedly")
}

// WithDetail adds one of the lines with which an ActorDiedError goes on. found is false for any other line.
func (w RayWorker) WithDetail(line string) (worker RayWorker, found bool) {
	key, value, _ := strings.Cut(line, ": ")
	switch key {
	case "class_name":
		w.Name, _, _ = strings.Cut(value, " ")
	case "pid":
		w.PID = max(numberOrNone(value), 0)
	case "actor_id", "name", "namespace", "ip":
	default:
		return w, false
	}
	return w, true
}
