package diagnose

import (
	"slices"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// stall holds the sample of a stall, with the ranks classified. Its explain methods are the rules for stalls. Each
// of those methods returns a Diagnosis without a Cause if it does not apply.
type stall struct {
	rules  *Rules
	sample Sample
	// ranks are the live ranks, in ascending order. Each of them is in either waiting or notWaiting.
	ranks []*rank
	// waiting are the ranks that wait for other ranks.
	waiting []*rank
	// notWaiting are the ranks that do something of their own, or are stuck in it.
	notWaiting []*rank
	// missingCache holds the results of missingFrom.
	missingCache map[string][]*rank
	// rayRoles has the roles of Ray's own processes, by pid.
	rayRoles map[int]rayRole
}

// Stall explains why a job makes no progress.
func (r *Rules) Stall(sample Sample) Diagnosis { return r.newStall(sample).diagnose() }

func (s *stall) diagnose() Diagnosis {
	sample := s.sample
	d := s.explain()
	if d.Culprits == nil {
		d.Culprits = []int{}
	}
	if len(d.Culprits) > 0 && d.Node == "" {
		d.Node = s.hostOf(d.Culprits[0])
	}
	if s.culpritMayBeOutOfSight(d) || s.mayWaitForUnseenRay(d) {
		d.WaitsForUnseenRanks = true
	}
	d.Groups = s.groups(d.Culprits)
	d.TimedOut = s.rules.timeoutReports(sample)
	if d.Cause.MayHangOnGPU() {
		d.Placements = s.placements()
	}
	d.Notes = append(d.Notes, s.unreadableStackNotes()...)

	// A fault explains a stall only if a rank hangs on its GPU or in a collective, and no other rank may be to blame.
	faultMayExplain := d.Cause == DeviceHang || d.Cause == CollectiveHang
	if sample.Fault.Found() && faultMayExplain && !d.WaitsForUnseenRanks {
		d = d.WithFault(sample.Fault)
		d.Proof = sample.Fault.String()
	}
	return d
}

func (r *Rules) newStall(sample Sample) *stall {
	roles := rayRoles(sample.Processes)
	sample = withoutGuessedRayRanks(r.withRayTasksFirst(sample), roles)
	s := &stall{
		rules:        r,
		sample:       sample,
		ranks:        r.liveRanks(sample),
		missingCache: map[string][]*rank{},
		rayRoles:     roles,
	}
	for _, live := range s.ranks {
		if live.waitsForOthers() {
			s.waiting = append(s.waiting, live)
		} else {
			s.notWaiting = append(s.notWaiting, live)
		}
	}
	s.addPrintedExceptions()
	return s
}

// addPrintedExceptions finds in the job's output the exception of a rank that has no hook to report it. Such a rank is
// exiting, for example in MPI_Finalize, while the other ranks still wait for it.
func (s *stall) addPrintedExceptions() {
	for _, r := range s.notWaiting {
		if !r.isExiting() || r.exception != "" {
			continue
		}
		r.exception = s.rules.errorOfRank(r.number, s.sample.Errors).Text
		if r.exception == "" && len(s.waiting) > 0 {
			r.exception = s.rules.errorOfRank(launcher.NoRank, s.sample.Errors).Text
		}
	}
}

// explain tries the rules in order. Each rule may assume that the earlier rules did not apply.
func (s *stall) explain() Diagnosis {
	for _, rule := range []func() Diagnosis{
		s.explainBlockedOutput,
		s.explainLostNode,
		s.explainIdleRayRanks,
		s.explainNoLiveRanks,
		s.explainDeadRank,
		s.explainRendezvous,
		s.explainSomeWaiting,
		s.explainAllWaiting,
	} {
		if d := rule(); d.Cause != "" {
			return d
		}
	}
	return s.explainNobodyWaiting()
}

// explainBlockedOutput applies if the job cannot write its output.
func (s *stall) explainBlockedOutput() Diagnosis {
	writesOutput := func(thread stacks.Thread) bool {
		call := thread.Call
		return call != nil && call.Name == "write" && !isOnDisk(call.Path) &&
			slices.Contains(s.sample.Outputs, call.Path)
	}
	isBlocked := func(p stacks.Process) bool { return slices.ContainsFunc(p.Threads, writesOutput) }
	if !s.sample.OutputBlocked && !slices.ContainsFunc(s.sample.Processes, isBlocked) {
		return Diagnosis{}
	}
	return Diagnosis{Cause: OutputBlocked, Summary: "nobody reads the job's output", WaitsForUser: true}
}

// explainSomeWaiting applies if some ranks wait while other ranks do something else.
func (s *stall) explainSomeWaiting() Diagnosis {
	if len(s.waiting) == 0 || len(s.notWaiting) == 0 {
		return Diagnosis{}
	}
	waits := s.waits()
	culprits, missed := s.missingIdleRanks(waits)
	if len(culprits) == 0 {
		// The ranks that do not wait may have nothing to do with a deadlock among the others.
		roots := filter(rootCauseWaits(waits), func(w wait) bool { return len(w.missing) > 0 || s.isLeftBehind(w) })
		if len(roots) > 0 {
			return s.explainRootCauses(roots, waits)
		}
		// Without counts, every rank that does not wait is a suspect, and has missed what most ranks wait in.
		sets := groupBy(s.waiting, (*rank).waitsIn)
		culprits = s.notWaiting
		missed = "never joined " + sets[len(sets)-1][0].waitsIn()
	}
	d := s.explainStuckRanks(culprits, missed)
	if d.Cause == RankStuck && s.waiting[0].isInRendezvous() && !s.waiting[0].isInNewGroup() {
		d.Cause = Rendezvous
	}
	d.Notes = append(d.Notes, chainNotes(waits)...)
	return d
}

// missingIdleRanks returns the ranks that are waited for, and that wait for no other rank. missed says what those
// ranks have failed to do, as in "never joined all_reduce #7".
func (s *stall) missingIdleRanks(waits []wait) (culprits []*rank, missed string) {
	isCulprit := map[*rank]bool{}
	for _, w := range waits {
		for _, r := range filter(w.missing, func(r *rank) bool { return !r.waitsForOthers() }) {
			isCulprit[r] = true
			missed = w.describeMissedPart(r)
		}
	}
	return filter(s.ranks, func(r *rank) bool { return isCulprit[r] }), missed
}

// explainNobodyWaiting is the last rule, for live ranks of which none waits for another. It always applies.
func (s *stall) explainNobodyWaiting() Diagnosis {
	unfinished := filter(s.ranks, func(r *rank) bool { return !r.isExiting() || r.main.isStopped() })
	if len(unfinished) == 0 {
		return s.explainExitHang()
	}
	if withTask := filter(unfinished, func(r *rank) bool { return !r.isIdleRayWorker() }); len(withTask) > 0 {
		unfinished = withTask
	}
	visiblyBlocked := filter(unfinished, func(r *rank) bool {
		return r.main.isStopped() || s.blockerOf(r).cause != RankStuck
	})
	notPolling := filter(unfinished, func(r *rank) bool { return !r.main.isPolling() })
	switch {
	case len(visiblyBlocked) > 0:
		return s.explainStuckRanks(visiblyBlocked, "")
	case len(unfinished) == 1 || len(unfinished) < len(s.ranks):
		return s.explainStuckRanks(unfinished, "")
	case len(notPolling) > 0 && 2*len(notPolling) <= len(unfinished): // The others poll for what these should deliver.
		return s.explainStuckRanks(notPolling, "")
	}
	summary := "no rank advances, and none waits for another; no single culprit"
	return Diagnosis{
		Cause:   Unknown,
		Summary: summary + s.describeWhatHoldsUp(rankNumbers(unfinished), unfinished[0]),
		Notes:   s.stuckRankNotes(unfinished[0], Unknown),
	}
}

// seesAllRanks reports whether the sample covers every rank of the job, alive or dead.
func (s *stall) seesAllRanks() bool {
	if s.sample.RanksOutOfSight || len(s.sample.SilentNodes) > 0 {
		return false
	}
	worldSize := s.sample.WorldSize
	return worldSize <= s.sample.LocalSize || worldSize <= len(rankNumbers(s.ranks))+len(s.deadRanks())
}

// culpritMayBeOutOfSight reports whether the ranks in the sample may be held up by a rank on a node that the
// evidence does not cover.
func (s *stall) culpritMayBeOutOfSight(d Diagnosis) bool {
	if !s.sample.RanksOutOfSight || d.Cause == NodeLost || d.Proof != "" {
		return false
	}
	return len(s.notWaiting) == 0 || d.Cause == Unknown || d.Cause == RankStuck && len(s.waiting) == 0
}

// coveredNodes names, for a summary, the nodes that the sample covers.
func (s *stall) coveredNodes() string {
	if len(s.sample.Processes) > 0 && s.sample.Processes[0].Host != "" {
		return "the nodes that stepwatch can see"
	}
	return "this node"
}

// hostOf names the node of a rank. It returns "" unless the sample covers many nodes.
func (s *stall) hostOf(number int) string {
	for _, exit := range s.sample.RankExits {
		if exit.Rank == number {
			return exit.Host
		}
	}
	for _, p := range s.sample.Processes {
		if isRank(p) && p.Rank == number {
			return p.Host
		}
	}
	return ""
}

// placements says where each live rank runs.
func (s *stall) placements() []Placement {
	placements := make([]Placement, len(s.ranks))
	for i, r := range s.ranks {
		placements[i] = Placement{Rank: r.number, Host: r.process.Host, Device: s.sample.Devices[r.process.PID]}
	}
	return placements
}

// unreadableStackNotes says which ranks have stacks that are missing or incomplete, and why.
func (s *stall) unreadableStackNotes() []string {
	unreadable := filter(s.ranks, func(r *rank) bool { return r.process.Problem != "" })
	byProblem := groupBy(unreadable, func(r *rank) string { return r.process.Problem })
	var notes []string
	for _, ranks := range firstN(byProblem, maxListed) {
		notes = append(notes, FormatRanks(rankNumbers(ranks))+": "+ranks[0].process.Problem)
	}
	return notes
}
