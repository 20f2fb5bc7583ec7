package node

import (
	"slices"
	"strings"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/proc"
)

// wrappers are the programs that people put between a launcher and a rank.
var wrappers = []string{
	"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "env", "time", "timeout", "nice", "nohup", "stdbuf", "setsid",
	"numactl", "taskset", "uv", "conda", "pixi", "poetry", "nsys", "starter", "starter-suid", "tee",
}

// candidate is a process that may be a rank.
type candidate struct {
	proc.Process
	heartbeat.Place
	declared int // the rank that it has given itself, or probes.NoRank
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

// findRanks returns the rank of each process that is one, by pid. all has parents before children.
//
// Variables alone do not tell: workers inherit those of their rank, and launchers those of the
// scheduler. So a process is a rank if it is the first in its line of descent to have its place, and
// has started none with a place from a launcher further in. One that gives its own rank is believed.
// If there is no rank at all, and lone allows it, the main program is rank 0.
func findRanks(all []candidate, lone func(pid int) bool) map[int]int {
	byPID, children := map[int]candidate{}, map[int][]candidate{}
	for _, c := range all {
		byPID[c.PID], children[c.Parent] = c, append(children[c.Parent], c)
	}
	var below func(c candidate) []candidate
	below = func(c candidate) (family []candidate) {
		for _, child := range children[c.PID] {
			family = append(append(family, child), below(child)...)
		}
		return family
	}
	inner := func(top candidate) candidate {
		best := top
		for _, c := range below(top) {
			if top.wraps() && c.appeal() > best.appeal() {
				best = c
			}
		}
		return best
	}

	ranks, taken := map[int]int{}, map[int]bool{}
	for _, c := range all {
		if c.declared != probes.NoRank {
			ranks[c.PID], taken[c.declared] = c.declared, true
		}
	}
	for _, orphans := range []bool{false, true} { // a daemon that a rank has left behind is not a second one
		for i, c := range all {
			parent, hasParent := byPID[c.Parent]
			inherited := hasParent && (parent.Place == c.Place || parent.declared == c.Rank)
			orphan := !hasParent && i > 0
			if c.Rank == probes.NoRank || c.declared != probes.NoRank || inherited || orphan != orphans || orphan && taken[c.Rank] {
				continue
			}
			launches := slices.ContainsFunc(below(c), func(d candidate) bool {
				return d.declared != probes.NoRank || d.Rank != probes.NoRank && d.Source <= c.Source && d.Rank != c.Rank || d.Source < c.Source
			})
			if main := inner(c); !launches && !diagnose.IsLauncher(main.Name) && lone(main.PID) {
				ranks[main.PID], taken[c.Rank] = c.Rank, true
			}
		}
	}
	if len(ranks) == 0 && len(all) > 0 {
		if main := inner(all[0]); !diagnose.IsLauncher(main.Name) && lone(main.PID) {
			ranks[main.PID] = 0
		}
	}
	return ranks
}
