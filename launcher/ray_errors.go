package launcher

import (
	"strings"

	"stepwatch/internal/lazy"
)

// This file reads the errors that Ray carries from its workers to the driver.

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
