package diagnose

// This file explains the stall of a job on Ray.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// rayDrivers returns the live processes that use Ray, and that Ray has not started.
func (s *stall) rayDrivers() []stacks.Process {
	return filter(s.sample.Processes, func(p stacks.Process) bool {
		return s.rayRoles[p.PID] == outsideRay && !launcher.IsRayInstaller(p.Name) && !isDead(p) && usesRay(p)
	})
}

// mayWaitForUnseenRay reports whether the job may be waiting for Ray workers that no stepwatch can see. That is so if
// someone else has started the cluster, or some of its nodes.
func (s *stall) mayWaitForUnseenRay(d Diagnosis) bool {
	if d.Proof != "" || d.Cause == NodeLost || s.seesWholeRayCluster() {
		return false
	}
	if slices.ContainsFunc(s.notWaiting, func(r *rank) bool { return waitsInRay(r.main.thread) }) {
		return true
	}
	if len(s.waiting) > 0 {
		return len(s.rayRoles) > 0 && len(s.notWaiting) == 0
	}
	return slices.ContainsFunc(s.rayDrivers(), func(p stacks.Process) bool {
		return !s.rules.classifyThread(p.MainThread()).kind.isSpecific()
	})
}

// seesWholeRayCluster reports whether the sample has the head of a cluster, and no sign of a node beyond the sample. In
// a sample of several nodes, the connections to watched nodes lead outside too, so they are not checked.
func (s *stall) seesWholeRayCluster() bool {
	isOutside := func(connection stacks.Connection) bool { return connection.PeerPID == 0 }
	return slices.ContainsFunc(s.sample.Processes, func(p stacks.Process) bool {
		return launcher.IsRayHead(p.Name) && (p.Host != "" || !slices.ContainsFunc(p.Usage.Connections, isOutside))
	})
}

// isRayAtRest reports whether a process is one of Ray's own, and has no task.
func (s *stall) isRayAtRest(p stacks.Process) bool {
	return s.rayRoles[p.PID] == rayDaemon || launcher.IsRayInstaller(p.Name) || waitsForRayTask(p.MainThread())
}

// rayTasks returns the tasks that the workers run, apart from one process. It leaves out the tasks that wait in Ray
// themselves, and those that run only a library's code, unless no other task would be left.
func (s *stall) rayTasks(exceptPID int) []threadOfRank {
	var tasks []threadOfRank
	for _, p := range s.sample.Processes {
		main := p.MainThread()
		hasTask := slices.ContainsFunc(main.Frames, isPython) && !waitsForRayTask(main)
		if s.rayRoles[p.PID] == rayWorker && p.PID != exceptPID && hasTask {
			tasks = append(tasks, threadOfRank{process: p, class: s.rules.classifyThread(main), isRayTask: true})
		}
	}
	for _, isPreferred := range []func(threadOfRank) bool{
		func(task threadOfRank) bool { return !waitsInRay(task.class.thread) },
		func(task threadOfRank) bool { return s.runsUserPython(task.process) },
	} {
		if preferred := filter(tasks, isPreferred); len(preferred) > 0 {
			tasks = preferred
		}
	}
	return tasks
}

// tasksAwaitedBy returns the tasks for which a rank may be waiting. A driver may also poll, or await in an event loop.
func (s *stall) tasksAwaitedBy(r *rank) []threadOfRank {
	if len(s.rayRoles) == 0 {
		return nil
	}
	call := r.main.thread.Call
	isDriver := s.rayRoles[r.process.PID] == outsideRay && usesRay(r.process)
	mayPoll := r.main.isPolling() || call != nil && call.Name == "epoll_wait"
	if waitsInRay(r.main.thread) || isDriver && mayPoll {
		return s.rayTasks(r.process.PID)
	}
	return nil
}

// describeRayWorker names a worker, as in "Ray worker 4711 (Trainer.step)".
func describeRayWorker(pid int, name string) string {
	const maxProcessName = 15
	title, isProcessName := strings.CutPrefix(name, "ray::")
	if isProcessName && len(name) == maxProcessName { // The kernel has cut the name short, perhaps within the method.
		title, _, _ = strings.Cut(title, ".")
	}
	return fmt.Sprintf("Ray worker %d (%s)", RealPID(pid), cmp.Or(title, "unnamed"))
}

// rayTaskNotes says where some tasks are.
func rayTaskNotes(tasks []threadOfRank) []string {
	var notes []string
	for _, task := range firstN(tasks, maxListed) {
		worker := describeRayWorker(task.process.PID, task.process.Name)
		if task.process.Host != "" {
			worker += " on " + task.process.Host
		}
		notes = append(notes, worker+": "+task.class.describe())
	}
	return notes
}

// explainIdleRayRanks applies to a job on Ray in which no rank has a task, so that the driver or another worker must be
// what holds the job up.
func (s *stall) explainIdleRayRanks() Diagnosis {
	if len(s.rayRoles) == 0 || !every(s.ranks, (*rank).isIdleRayWorker) {
		return Diagnosis{}
	}
	d := Diagnosis{Cause: Unknown, Summary: "no rank has a task from Ray"}
	mayWaitForTasks := true
	isUsersDriver := func(p stacks.Process) bool { return !launcher.IsNeverARank(p.Name) && s.runsUserPython(p) }
	drivers := filter(s.rayDrivers(), isUsersDriver)
	if len(drivers) == 0 && len(s.ranks) == 0 { // The job is over or has yet to begin, and only Ray itself runs.
		return Diagnosis{}
	}
	if len(drivers) > 0 {
		main := s.rules.classifyThread(drivers[len(drivers)-1].MainThread())
		d.Summary += "; the driver is in " + main.location()
		mayWaitForTasks = waitsInRay(main.thread)
	}
	tasks := s.rayTasks(0)
	if len(tasks) > 0 && mayWaitForTasks {
		worker := describeRayWorker(tasks[0].process.PID, tasks[0].process.Name)
		d.Summary += "; " + worker + " is in " + tasks[0].class.location()
	}
	d.Notes = rayTaskNotes(tasks)
	return d
}

func (r *rank) isIdleRayWorker() bool { return waitsForRayTask(r.main.thread) && !r.main.isStopped() }
