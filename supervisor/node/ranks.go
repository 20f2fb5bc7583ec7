package node

import (
	"slices"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
)

// wrappers are the programs that people put between a launcher and a rank.
var wrappers = []string{
	"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "env", "time", "timeout", "nice", "nohup", "stdbuf", "setsid",
	"numactl", "taskset", "uv", "conda", "pixi", "poetry", "nsys", "starter", "starter-suid", "tee",
}

// candidate is a process that may be a rank.
type candidate struct {
	proc.Process
	launcher.RankInfo
	declared int // the rank that it has given itself, or launcher.NoRank
	client   bool
}

func (c candidate) wraps() bool {
	return slices.Contains(wrappers, c.Name) || strings.HasSuffix(c.Name, ".sh")
}

// appeal ranks the processes below a wrapper by how likely they are to be the one that matters.
func (c candidate) appeal() int {
	switch {
	case c.client:
		return 3
	case c.wraps() || c.Dead():
		return 0
	case strings.HasPrefix(c.Name, "python"):
		return 2
	}
	return 1
}

// family is a set of candidates by their parent's pid.
type family map[int][]candidate

func (f family) below(c candidate) (all []candidate) {
	for _, child := range f[c.PID] {
		all = append(append(all, child), f.below(child)...)
	}
	return all
}

// inner looks through a wrapper.
func (f family) inner(top candidate) candidate {
	best := top
	for _, c := range f.below(top) {
		if top.wraps() && c.appeal() > best.appeal() {
			best = c
		}
	}
	return best
}

// launches reports whether c has started a process with a rank of its own.
func (f family) launches(c candidate) bool {
	return slices.ContainsFunc(f.below(c), func(d candidate) bool {
		return d.declared != launcher.NoRank || d.Source < c.Source || d.Source == c.Source && d.Rank != c.Rank
	})
}

// findRanks returns the rank of each process that is one, by pid. all has the main process first, and
// parents before children.
//
// Variables alone do not tell: workers inherit those of their rank, and launchers those of the
// scheduler. So a process is a rank if it is the first in its line of descent to have its place, and
// has launched no other. One that gives its own rank is believed. If there is no rank at all, the main
// program has the fallback.
func (c *census) findRanks(all []candidate) map[int]int {
	byPID, f, ranks := map[int]candidate{}, family{}, map[int]int{}
	claim := func(p candidate, number int) {
		// A launcher whose ranks have all gone does not become one.
		if !diagnose.IsLauncher(p.Name) && !c.launchers[p.PID] {
			ranks[p.PID], c.pids[number] = number, p.PID
		}
	}
	for _, p := range all {
		byPID[p.PID], f[p.Parent] = p, append(f[p.Parent], p)
		if p.declared != launcher.NoRank {
			ranks[p.PID], c.pids[p.declared] = p.declared, p.PID
		}
	}
	var orphans []candidate
	for i, p := range all {
		switch parent, hasParent := byPID[p.Parent]; {
		case p.Rank == launcher.NoRank || p.declared != launcher.NoRank || f.launches(p):
		case hasParent && (parent.RankInfo == p.RankInfo || parent.declared == p.Rank):
		case !hasParent && i > 0:
			orphans = append(orphans, p)
		default:
			claim(f.inner(p), p.Rank)
		}
	}
	for _, p := range orphans { // what a rank has left behind neither doubles nor replaces it
		if holder, held := c.pids[p.Rank]; !held || holder == f.inner(p).PID {
			claim(f.inner(p), p.Rank)
		}
	}
	if len(ranks) == 0 && len(all) > 0 {
		claim(f.inner(all[0]), c.fallback)
	}
	return ranks
}
