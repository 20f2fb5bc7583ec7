package diagnose

import (
	"cmp"
	"maps"
	"slices"
)

// This file joins the samples of many nodes, so that the rules can read them as the sample of one large node.

// pidBits is enough bits for any pid of Linux. In a joined sample, the bits above those hold the index of the node.
const pidBits = 22

// RealPID turns a pid of a joined sample back into the pid that the process has on its own node. A negative number
// stands for a pid that is missing from a saved dump, and stays as it is.
func RealPID(pid int) int {
	if pid < 0 {
		return pid
	}
	return pid & (1<<pidBits - 1)
}

// joinNodes returns the sample and the activity of the whole job.
func (r *Rules) joinNodes(look Look) (Sample, Work) {
	own := look.Nodes[0]
	if !look.ManyNodes {
		sample := r.withRayTasksFirst(own.Sample)
		sample.RanksOutOfSight = sample.RanksOutOfSight || look.RanksOutOfSight
		work := own.work()
		return sample, work.withoutSpinningCollective(work.IdleRanks)
	}

	joined := Sample{
		Time:            own.Sample.Time,
		Interactive:     own.Sample.Interactive,
		RanksOutOfSight: look.RanksOutOfSight,
		PythonStates:    map[int]PythonState{},
		Devices:         map[int]string{},
		Phases:          map[int]string{},
		Addresses:       map[string][]string{},
	}
	for index, node := range look.Nodes {
		joined.addAbsence(node)
		sample := r.withRayTasksFirst(node.Sample)
		if node.LauncherOnly {
			sample = Sample{OutputBlocked: sample.OutputBlocked, Phases: sample.Phases}
		} else if node.Remote && node.WholeSample {
			sample = r.Essentials(sample)
		}
		joined.addSample(index, node, sample)
	}
	slices.SortStableFunc(joined.RankExits, func(a, b RankExit) int { return a.Time.Compare(b.Time) })
	slices.Sort(joined.SilentNodes)
	joined.SilentNodes = slices.Compact(joined.SilentNodes)
	if !joined.RanksOutOfSight && len(joined.SilentNodes) == 0 && joined.holdsAllRanks() {
		joined.LocalSize = joined.WorldSize
	}
	if AllStopped(joined.Processes) {
		return joined, Work{Activity: Suspended}
	}
	return joined, joinWork(look.Nodes)
}

// addAbsence records what it means for the job if a node is absent or has not answered.
func (s *Sample) addAbsence(node NodeLook) {
	switch {
	case node.Absence == NodeSilent, !node.Answered && node.Absence == NodeExited:
		s.SilentNodes = append(s.SilentNodes, node.Name)
	case !node.Answered && node.Absence == NodeKilled:
		s.KilledNodes = append(s.KilledNodes, node.Name)
	case node.missedItsAnswer():
		s.RanksOutOfSight = true
	}
}

// addSample adds the sample of the node with this index. It makes the node's pids unique in the job, and moves the
// node's times to the leader's clock.
func (s *Sample) addSample(index int, node NodeLook, sample Sample) {
	uniquePID := func(pid int) int { return index<<pidBits | pid }
	for _, p := range sample.Processes {
		p.PID = uniquePID(p.PID)
		p.Parent = uniquePID(p.Parent)
		p.Host = node.Name
		s.Processes = append(s.Processes, p)
	}
	for pid, state := range sample.PythonStates {
		s.PythonStates[uniquePID(pid)] = state
	}
	for pid, device := range sample.Devices {
		s.Devices[uniquePID(pid)] = device
	}
	for _, communicator := range sample.Communicators {
		countsByPID := map[int]map[string]int64{}
		for pid, counts := range communicator.Counts {
			countsByPID[uniquePID(pid)] = counts
		}
		communicator.Counts = countsByPID
		s.Communicators = append(s.Communicators, communicator)
	}
	s.Addresses[node.Name] = append(s.Addresses[node.Name], sample.Addresses[""]...)
	for _, exit := range sample.RankExits {
		exit.PID = uniquePID(exit.PID)
		exit.Time = asStored(exit.Time).Add(node.ClockSkew)
		exit.Host = node.Name
		s.RankExits = append(s.RankExits, exit)
	}
	s.WorldSize = max(s.WorldSize, sample.WorldSize)
	s.Errors = append(s.Errors, sample.Errors...)
	s.Outputs = append(s.Outputs, sample.Outputs...)
	s.OutputBlocked = s.OutputBlocked || sample.OutputBlocked
	s.Fault = cmp.Or(s.Fault, sample.Fault.On(node.Name))
	maps.Copy(s.Phases, sample.Phases)
}

// holdsAllRanks reports whether every rank of the job is in the sample, alive or ended.
func (s *Sample) holdsAllRanks() bool {
	count := len(s.RankExits)
	for _, p := range s.Processes {
		if isRank(p) {
			count++
		}
	}
	return count >= s.WorldSize
}

// joinWork counts a job as working if any node is working. The job is idle only if every node that should answer says
// that it is idle.
func joinWork(nodes []NodeLook) Work {
	var idleRanks []int
	nodesThatWaitForOthers := 0
	for _, node := range nodes {
		if !node.LauncherOnly {
			idleRanks = append(idleRanks, node.work().IdleRanks...)
		}
		if node.work().WaitsForOtherNodes {
			nodesThatWaitForOthers++
		}
	}

	joined := Work{Activity: Idle}
	var unawaited string
	for _, node := range nodes {
		work := node.work().withoutSpinningCollective(idleRanks)
		isAwaitedByAnother := nodesThatWaitForOthers > 1 || nodesThatWaitForOthers == 1 && !work.WaitsForOtherNodes
		if work.Activity == Idle && work.Unawaited != "" && isAwaitedByAnother {
			work = Work{Activity: Working, Reason: work.Unawaited}
		}
		if work.Unawaited != "" {
			unawaited = cmp.Or(unawaited, node.Name+": "+work.Unawaited)
		}
		if work.Reason != "" {
			work.Reason = node.Name + ": " + work.Reason
		}
		isExpected := node.Answered || node.missedItsAnswer()
		if isExpected && work.precedence() > joined.precedence() {
			joined = work
		}
	}
	joined.IdleRanks = idleRanks
	joined.Unawaited = unawaited
	return joined
}

// precedence orders the results of nodes. The job gets the result that is the strongest reason to let it run.
func (w Work) precedence() int {
	switch {
	case w.Activity == Working && !w.GPUBusyInSameCall:
		return 3
	case w.Activity == ActivityUnknown:
		return 2
	case w.Activity == Working:
		return 1
	}
	return 0
}

// withoutSpinningCollective discounts the load of a GPU whose rank waits for others, if any rank of the job is idle.
// The collective is then spinning until that rank joins it.
func (w Work) withoutSpinningCollective(idleRanks []int) Work {
	if !w.OnlyGPULoadOfWaiters || len(idleRanks) == 0 {
		return w
	}
	return Work{
		Activity: Idle, IdleRanks: w.IdleRanks, Unawaited: w.Unawaited, WaitsForOtherNodes: w.WaitsForOtherNodes,
	}
}

// work returns the node's Work, corrected for what the node's WorkTracker cannot know.
func (n NodeLook) work() Work {
	switch {
	case n.ProgressUnread:
		return Work{Activity: ActivityUnknown, Reason: "the job's progress could not be read"}
	case n.missedItsAnswer():
		return Work{Activity: ActivityUnknown, Reason: "the node has not answered"}
	case n.Launching:
		return Work{Activity: Idle}
	}
	return n.Work
}

// missedItsAnswer reports whether the node is connected and has processes, but has not answered this look.
func (n NodeLook) missedItsAnswer() bool { return !n.Answered && n.Absence == "" }
