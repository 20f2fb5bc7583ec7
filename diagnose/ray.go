package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file has what is particular to a job that runs on Ray. The workers of such a job are ranks if they have joined
// a process group of PyTorch's. Otherwise the driver is the only rank.

func isOfRayCore(frame stacks.Frame) bool {
	return frame.Native && strings.HasSuffix(frame.File, "/_raylet.so")
}

func isOfRay(frame stacks.Frame) bool {
	return isOfRayCore(frame) || strings.Contains(frame.File, "-packages/ray/")
}

// isInRayCore reports whether Ray's native code has made a thread's system call. That code exchanges heartbeats and
// metrics all the time.
func isInRayCore(thread stacks.Thread) bool {
	i := slices.IndexFunc(thread.Frames, func(frame stacks.Frame) bool { return isPython(frame) || isOfRayCore(frame) })
	return i >= 0 && isOfRayCore(thread.Frames[i])
}

// waitsForRayTask reports whether a thread is the main thread of a worker that has nothing to do.
func waitsForRayTask(thread stacks.Thread) bool {
	i := slices.IndexFunc(thread.Frames, isPython)
	return i >= 0 && thread.Frames[i].Function == "main_loop" && isOfRay(thread.Frames[i])
}

// waitsInRay reports whether a thread is in a call of Ray's, such as ray.get, and so may wait for any worker.
func waitsInRay(thread stacks.Thread) bool {
	for _, frame := range thread.Frames {
		isInstalled := strings.Contains(frame.File, "-packages/")
		isOfStandardLibrary := strings.Contains(frame.File, "/lib/python3") && !isInstalled
		if isPython(frame) && !isOfStandardLibrary {
			return isOfRay(frame) && !waitsForRayTask(thread)
		}
	}
	return false
}

// usesRay reports whether any thread of a process runs Ray's code.
func usesRay(p stacks.Process) bool {
	return slices.ContainsFunc(p.Threads, func(thread stacks.Thread) bool {
		return slices.ContainsFunc(withoutInheritedFrames(thread.Frames), isOfRay)
	})
}

// rayRole is the part that a process has in a Ray cluster.
type rayRole int

const (
	// outsideRay is any process that Ray does not manage, such as the driver or a child of a worker.
	outsideRay rayRole = iota
	rayDaemon
	rayWorker
)

// rayRoles returns the roles of Ray's own processes, by pid. It is empty for a job that has not started Ray.
func rayRoles(processes []stacks.Process) map[int]rayRole {
	if !hasRayDaemon(processes) {
		return nil
	}
	roles := map[int]rayRole{}
	names := map[int]string{}
	for _, p := range processes {
		names[p.PID] = p.Name
		parentName := names[p.Parent]
		isChildOfDaemon := roles[p.Parent] == rayDaemon && !launcher.IsRaylet(parentName)
		switch {
		case launcher.IsRayDaemon(p.Name), isChildOfDaemon, launcher.IsRayDaemonScript(scriptOf(p)):
			roles[p.PID] = rayDaemon
		case launcher.IsRayWorker(p.Name, parentName):
			roles[p.PID] = rayWorker
		}
	}
	return roles
}

func hasRayDaemon(processes []stacks.Process) bool {
	return slices.ContainsFunc(processes, func(p stacks.Process) bool { return launcher.IsRayDaemon(p.Name) })
}

// UsesOutsideRayCluster reports whether one of a job's processes has connected to a Ray cluster that the job has not
// started. A driver has threads that listen to the cluster for as long as it is connected.
func UsesOutsideRayCluster(processes []stacks.Process) bool {
	isPythonOfRay := func(frame stacks.Frame) bool { return isPython(frame) && isOfRay(frame) }
	listensToCluster := func(thread stacks.Thread) bool { return slices.ContainsFunc(thread.Frames, isPythonOfRay) }
	return !hasRayDaemon(processes) && slices.ContainsFunc(processes, func(p stacks.Process) bool {
		return slices.ContainsFunc(otherThreads(p), listensToCluster)
	})
}

// scriptOf returns the file in which a Python program begins, or "".
func scriptOf(p stacks.Process) string {
	for _, frame := range slices.Backward(p.MainThread().Frames) {
		if isPython(frame) {
			return frame.File
		}
	}
	return ""
}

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

// rayTasksSign finds a worker that goes through many like tasks, and is blocked at the same line at every look. Unlike
// a task that polls, such a worker gets its tasks and sends its results over a connection.
func (c threadChange) rayTasksSign() string {
	runsTask := slices.ContainsFunc(c.now.Frames, isOfRayCore) && !waitsInRay(c.now)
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

// withRayTasksFirst returns a sample in which the thread that runs a worker's task stands in the place of the main
// thread. Ray Train, and actors that are threaded or asynchronous, leave the main thread waiting for further tasks.
func (r *Rules) withRayTasksFirst(sample Sample) Sample {
	roles := rayRoles(sample.Processes)
	if len(roles) == 0 {
		return sample
	}
	sample.Processes = slices.Clone(sample.Processes)
	sample.PythonStates = maps.Clone(sample.PythonStates)
	for i, p := range sample.Processes {
		// The id of a real main thread is the pid. Any other first thread has been put there before.
		if roles[p.PID] != rayWorker || p.MainThread().ID != RealPID(p.PID) {
			continue
		}
		task := r.rayTaskThread(p, sample.Trainers[p.PID])
		if task <= 0 {
			continue
		}
		sample.Processes[i].Threads = slices.Concat(p.Threads[task:task+1], p.Threads[:task], p.Threads[task+1:])
		if state, known := sample.PythonStates[p.PID]; known {
			state.Returns = nil // That count is of the real main thread.
			sample.PythonStates[p.PID] = state
		}
	}
	return sample
}

// rayTaskThread returns the index of the thread that runs a worker's task, or -1. steppingID is the thread that has
// made the first step, or 0.
func (r *Rules) rayTaskThread(p stacks.Process, steppingID int) int {
	beginsTask := func(frame stacks.Frame) bool {
		return isOfRay(frame) && (frame.Function == "_run_target" || path.Base(frame.File) == "function_manager.py")
	}
	makesSteps := func(thread stacks.Thread) bool { return thread.ID == steppingID && r.runsUserPython(thread) }
	runsAnyTask := func(thread stacks.Thread) bool { return slices.ContainsFunc(thread.Frames, beginsTask) }
	runsUsersTask := func(thread stacks.Thread) bool {
		isCalledByRay := runsAnyTask(thread) || slices.ContainsFunc(thread.Frames, isOfRayCore)
		return isCalledByRay && r.runsUserPython(thread)
	}
	for _, isWanted := range []func(stacks.Thread) bool{makesSteps, runsUsersTask, runsAnyTask} {
		if i := slices.IndexFunc(p.Threads, isWanted); i >= 0 {
			return i
		}
	}
	return -1
}

// withoutGuessedRayRanks takes the rank from the processes that have it only from Slurm or by a guess. Those are the
// driver if some workers are ranks, and on a node without a driver, a service of Ray's or a command of the shell.
func withoutGuessedRayRanks(sample Sample, roles map[int]rayRole) Sample {
	if len(roles) == 0 {
		return sample
	}
	workersAreRanks := slices.ContainsFunc(sample.Processes, func(p stacks.Process) bool {
		return isRank(p) && roles[p.PID] == rayWorker
	})
	sample.Processes = slices.Clone(sample.Processes)
	for i, p := range sample.Processes {
		isNative := p.Python == "" && p.Problem == ""
		isNoDriver := isNative || roles[p.PID] == rayDaemon
		if isRank(p) && roles[p.PID] != rayWorker && (workersAreRanks || isNoDriver) {
			sample.Processes[i].Rank = launcher.NoRank
			sample.WorldSize = 0
		}
	}
	return sample
}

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

// seesWholeRayCluster reports whether the sample has the head of a cluster, and no sign of a node beyond the sample. A
// joined sample cannot show such a node, since there every other node is a peer outside the head's own node.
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

// rayTasks returns the tasks that the workers run, apart from one process. It leaves out a task that itself waits in
// Ray, and one that runs only a library's code, unless there is no other task.
func (s *stall) rayTasks(exceptPID int) []threadOfRank {
	var tasks []threadOfRank
	for _, p := range s.sample.Processes {
		main := p.MainThread()
		hasTask := slices.ContainsFunc(main.Frames, isPython) && !waitsForRayTask(main)
		if s.rayRoles[p.PID] == rayWorker && p.PID != exceptPID && hasTask {
			tasks = append(tasks, threadOfRank{process: p, class: s.rules.classifyThread(main), isRayTask: true})
		}
	}
	for _, isTelling := range []func(threadOfRank) bool{
		func(task threadOfRank) bool { return !waitsInRay(task.class.thread) },
		func(task threadOfRank) bool { return s.runsUserPython(task.process) },
	} {
		if telling := filter(tasks, isTelling); len(telling) > 0 {
			tasks = telling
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

// failureOfRayWorker finds the worker whose failure has reached the driver and has ended it. The result has the rank
// launcher.NoRank if that worker is no rank.
func (r *Rules) failureOfRayWorker(exits []RankExit, lines []ErrorLine) (RankExit, bool) {
	var failures []RankExit
	for _, line := range lines {
		if line.isFatal() && line.RayWorker.Name != "" {
			failures = append(failures, rayFailureOf(line, exits))
		}
	}
	if len(failures) == 0 {
		return RankExit{}, false
	}
	if i := slices.IndexFunc(failures, func(failure RankExit) bool { return !r.isSecondary(failure.Error) }); i >= 0 {
		return failures[i], true
	}
	// The driver has heard only from ranks that have lost a connection, so the first rank to end may be the cause.
	if len(exits) == 0 || !exits[0].IsRayWorker || r.errorRuleFor(failures[0].Error).timeout {
		return RankExit{}, false
	}
	return exits[0], every(failures, func(victim RankExit) bool { return victim.Rank != exits[0].Rank })
}

// rayFailureOf turns an error that Ray has carried to the driver into the failure of its worker.
func rayFailureOf(line ErrorLine, exits []RankExit) RankExit {
	failure := RankExit{Rank: line.Rank}.withError(line)
	for _, exit := range exits {
		if exit.IsRayWorker && RealPID(exit.PID) == line.RayWorker.PID {
			failure.Rank = exit.Rank
			failure.Host = exit.Host
		}
	}
	hasDied := launcher.ReportsActorDeath(line.Text)
	if hasDied {
		failure.ErrorLocation = "" // That is only where the driver has learnt of the death.
	}
	switch {
	case failure.Rank == launcher.NoRank:
		failure.rayWorker = line.RayWorker
	case hasDied:
		failure.Error = ""
		failure.Sudden = true
	}
	return failure
}
