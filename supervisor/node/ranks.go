package node

import (
	"slices"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/launcher"
)

// candidate is a process that may be a rank.
type candidate struct {
	process proc.Process
	// info is what the process's environment says.
	info launcher.RankInfo
	// declaredRank is the rank that the process has given itself, or launcher.NoRank.
	declaredRank int
	// isClient means that the process is connected to the heartbeat socket.
	isClient bool
	// belongsToRay means that the process is one of Ray's services, or descends from one.
	belongsToRay bool
}

func (c candidate) isWrapper() bool { return launcher.IsWrapper(c.process.Name) }

// trainerScore orders the processes below a wrapper by how likely each is to be the one that trains.
func (c candidate) trainerScore() int {
	switch {
	case c.belongsToRay:
		return 0
	case c.isClient:
		return 3
	case c.isWrapper() || c.process.Dead():
		return 0
	case strings.HasPrefix(c.process.Name, "python"):
		return 2
	}
	return 1
}

// candidateTree links candidates to their parents and children.
type candidateTree struct {
	// all has the command's own process first, and parents before their children.
	all      []candidate
	byPID    map[int]candidate
	children map[int][]candidate // by the parent's pid
}

func newCandidateTree(all []candidate) candidateTree {
	tree := candidateTree{all: all, byPID: map[int]candidate{}, children: map[int][]candidate{}}
	for i, c := range all {
		parent := tree.byPID[c.process.Parent]
		c.belongsToRay = parent.belongsToRay || launcher.IsRayDaemon(c.process.Name)
		all[i] = c
		tree.byPID[c.process.PID] = c
		tree.children[c.process.Parent] = append(tree.children[c.process.Parent], c)
	}
	return tree
}

func (t candidateTree) descendants(c candidate) []candidate {
	var all []candidate
	for _, child := range t.children[c.process.PID] {
		all = append(all, child)
		all = append(all, t.descendants(child)...)
	}
	return all
}

// unwrap returns the process that a wrapper runs. It returns any other process unchanged.
func (t candidateTree) unwrap(top candidate) proc.Process {
	if !top.isWrapper() {
		return top.process
	}
	best := top
	for _, c := range t.descendants(top) {
		if c.trainerScore() > best.trainerScore() {
			best = c
		}
	}
	return best.process
}

// hasLaunchedRanks reports whether c has started a process with a rank of its own. Such a process has declared a rank,
// has its rank from an inner launcher, or has another rank from the same launcher.
func (t candidateTree) hasLaunchedRanks(c candidate) bool {
	return slices.ContainsFunc(t.descendants(c), func(below candidate) bool {
		fromInnerLauncher := below.info.Source < c.info.Source
		hasOtherRank := below.info.Source == c.info.Source && below.info.Rank != c.info.Rank
		return below.declaredRank != launcher.NoRank || fromInnerLauncher || hasOtherRank
	})
}

// findRanks returns the number of each rank, by pid. The caller must hold c.mu.
//
// Variables alone do not tell which processes are ranks: workers inherit the variables of their rank, and launchers
// those of the scheduler. So a process is a rank if it has not inherited its rank from its parent, and has launched no
// ranks. A process that declares its own rank is believed. If there is no rank at all, the main program gets the
// fallback rank.
func (c *census) findRanks(tree candidateTree) map[int]int {
	ranks := map[int]int{}
	assign := func(p proc.Process, rank int) {
		ranks[p.PID] = rank
		c.pidOfRank[rank] = p.PID
	}
	// A launcher whose ranks have all gone does not become a rank.
	assignUnlessLauncher := func(p proc.Process, rank int) {
		if !launcher.IsNeverARank(p.Name) && !c.launcherPIDs[p.PID] {
			assign(p, rank)
		}
	}

	for _, p := range tree.all {
		if p.declaredRank != launcher.NoRank {
			assign(p.process, p.declaredRank)
		}
	}
	var orphans []candidate
	for i, p := range tree.all {
		if p.info.Rank == launcher.NoRank || p.declaredRank != launcher.NoRank || tree.hasLaunchedRanks(p) {
			continue
		}
		parent, hasParent := tree.byPID[p.process.Parent]
		inherited := hasParent && (parent.info == p.info || parent.declaredRank == p.info.Rank)
		inherited = inherited || p.belongsToRay && p.info.IsFromSlurm()
		if !hasParent && i > 0 {
			orphans = append(orphans, p)
		} else if !inherited {
			assignUnlessLauncher(tree.unwrap(p), p.info.Rank)
		}
	}
	// An orphan may be a daemon that a rank has left behind. It gets its rank only if no other process has held it.
	for _, orphan := range orphans {
		p := tree.unwrap(orphan)
		holder, held := c.pidOfRank[orphan.info.Rank]
		if !held || holder == p.PID {
			assignUnlessLauncher(p, orphan.info.Rank)
		}
	}
	if len(ranks) == 0 && len(tree.all) > 0 {
		assignUnlessLauncher(tree.unwrap(tree.all[0]), c.fallbackRank)
	}
	return ranks
}
