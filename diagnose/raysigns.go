package diagnose

// This file has the signs of work that are particular to Ray.

import (
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// noteRayDaemons remembers Ray's services. Some are known only by their stacks, which not every look can read.
func (t *WorkTracker) noteRayDaemons(processes []stacks.Process) {
	for pid, role := range rayRoles(processes) {
		if role == rayDaemon {
			t.rayDaemons[pid] = true
		}
	}
}

// isRayWorkerAtRest reports whether a worker has slept without a task at both looks. Such a worker wakes so often that
// on a crowded node its waits for a CPU alone make it seem busy.
func (c threadChange) isRayWorkerAtRest() bool {
	return len(c.now.Samples) == 0 && waitsForRayTask(c.before) && waitsForRayTask(c.now)
}

// rayTasksSign finds a worker that goes through many similar tasks, and is blocked at the same line at every look.
// Unlike a task that polls, such a worker gets its tasks and sends its results over a connection.
func (c threadChange) rayTasksSign() string {
	runsTask := slices.ContainsFunc(c.now.Frames, isRayCoreFrame) && !waitsInRay(c.now)
	if !runsTask || !c.class.rules.runsUserPython(c.now) {
		return ""
	}
	isBlockedAgain := c.class.kind == kindOther && c.now.Call != nil && c.wasScheduled()
	tracker := c.process.tracker
	hasCarriedTask := func(connection stacks.Connection) bool {
		const minTaskBytes = 256 // The pings that keep a connection alive are smaller.
		hasGrown := connection.Bytes >= tracker.connectionBytes[connection.Socket]+minTaskBytes
		return hasGrown && !tracker.rayDaemons[connection.PeerPID]
	}
	if isBlockedAgain && slices.ContainsFunc(c.process.now.Usage.Connections, hasCarriedTask) {
		return "goes from one task to the next in " + c.class.location()
	}
	return ""
}

// rayDaemonSign is signOfWork for one of Ray's services. Those collect metrics and logs whether or not the job hangs.
// The job may wait for them only while they start, and while the raylet moves objects between nodes.
func (c processChange) rayDaemonSign() sign {
	isImporting := slices.ContainsFunc(c.now.MainThread().Frames, func(frame stacks.Frame) bool {
		return strings.HasPrefix(frame.File, "<frozen importlib")
	})
	switch {
	case isImporting:
		return c.signOfWork()
	case launcher.IsRaylet(c.now.Name):
		return sign{text: c.trafficSign(), strength: signAwaited}
	}
	return sign{}
}
