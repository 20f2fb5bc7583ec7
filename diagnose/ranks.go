package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// rank is a live rank with all that is known of it.
type rank struct {
	stance       // of its main thread
	spot     int // equal for ranks with equal sites
	number   int
	process  stacks.Process
	children []stacks.Process // all its descendants
	PythonState
}

func isDead(p stacks.Process) bool { return p.State == "Z" && len(p.Threads) <= 1 }

// owners maps each pid to the pid of the rank that it is, or descends from.
func owners(processes []stacks.Process) map[int]int {
	owner := map[int]int{}
	for _, p := range processes {
		if p.Rank != launcher.NoRank {
			owner[p.PID] = p.PID
		} else if parent, ok := owner[p.Parent]; ok {
			owner[p.PID] = parent
		}
	}
	return owner
}

// readings reads each stack once: the ranks of a large job share a few.
type readings struct {
	known map[*stacks.Frame]reading
	spots map[string]int
}

type reading struct {
	stance
	spot int
}

func (r readings) read(thread stacks.Thread) (s stance, spot int) {
	var key *stacks.Frame
	if len(thread.Frames) > 0 {
		key = &thread.Frames[0]
	}
	found, known := r.known[key]
	if !known || len(found.thread.Frames) != len(thread.Frames) {
		found.stance = readFrames(thread.Frames)
		site := found.site()
		if found.spot, known = r.spots[site]; !known {
			found.spot = len(r.spots)
			r.spots[site] = found.spot
		}
		r.known[key] = found
	}
	return found.of(thread), found.spot
}

func liveRanks(e Evidence) (ranks []*rank) {
	stances := readings{map[*stacks.Frame]reading{}, map[string]int{}}
	owner, byPID := owners(e.Processes), map[int]*rank{}
	for _, p := range e.Processes {
		if p.Rank == launcher.NoRank {
			if r := byPID[owner[p.PID]]; r != nil {
				r.children = append(r.children, p)
			}
			continue
		}
		if isDead(p) {
			continue
		}
		r := &rank{number: p.Rank, process: p, PythonState: e.PythonStates[p.PID]}
		r.stance, r.spot = stances.read(p.Main())
		// PyTorch's watchdog aborts from a thread of its own.
		if slices.ContainsFunc(p.Threads, func(t stacks.Thread) bool { s, _ := stances.read(t); return s.kind == aborting }) {
			r.kind = aborting
		}
		if r.kind == tearingDown {
			r.Error = cmp.Or(r.Error, r.Handling)
		} else if slices.ContainsFunc(r.thread.Frames, func(f stacks.Frame) bool { return !f.Native }) {
			r.Error = "" // pytest and IPython keep their last error in the same place, and go on
		}
		ranks, byPID[p.PID] = append(ranks, r), r
	}
	inferPending(byPID, e.Communicators)
	for _, r := range ranks {
		// A collective on a GPU is only queued. Its rank waits in whatever needs the result.
		if len(r.Pending) > 0 && (r.kind == onDevice || r.kind == inBackward) {
			r.kind = collective
		}
	}
	slices.SortStableFunc(ranks, func(a, b *rank) int { return a.number - b.number })
	return ranks
}

// waiting reports whether a rank waits for other ranks.
func (r *rank) waiting() bool {
	return !r.stopped() && r.Error == "" && (r.kind == collective || r.kind == meeting || r.kind == aborting)
}

// awaited names what a waiting rank waits in.
func (r *rank) awaited() string {
	switch {
	case r.kind == aborting:
		return "the abort of a communicator"
	case r.kind == collective && len(r.Pending) > 0:
		return r.Pending[0].Name
	}
	return cmp.Or(r.operation, "communication")
}

func numbers(ranks []*rank) []int {
	list := make([]int, len(ranks))
	for i, r := range ranks {
		list[i] = r.number
	}
	return slices.Compact(list)
}

func split(ranks []*rank, test func(*rank) bool) (yes, no []*rank) {
	for _, r := range ranks {
		if test(r) {
			yes = append(yes, r)
		} else {
			no = append(no, r)
		}
	}
	return yes, no
}

// partition sorts ranks into sets with equal keys, the smallest set first.
func partition(ranks []*rank, key func(*rank) string) (sets [][]*rank) {
	index := map[string]int{}
	for _, r := range ranks {
		k := key(r)
		if _, known := index[k]; !known {
			index[k], sets = len(sets), append(sets, nil)
		}
		sets[index[k]] = append(sets[index[k]], r)
	}
	slices.SortStableFunc(sets, func(a, b []*rank) int { return len(a) - len(b) })
	return sets
}

// group sorts ranks by their main thread's stack: those with a culprit first, then the rarest.
func (s *scene) group(culprits map[int]bool) []Group {
	groups := []Group{}
	for _, set := range partition(s.ranks, func(r *rank) string {
		return fmt.Sprint(r.kind, r.stopped(), r.awaited(), r.Pending[:min(len(r.Pending), 1)], culprits[r.number], r.spot)
	}) {
		first := set[0]
		g := Group{Frames: append([]stacks.Frame{}, first.thread.Frames...), Location: first.place(), GPU: s.Devices[first.process.PID]}
		for _, r := range set {
			g.Ranks, g.PIDs = append(g.Ranks, r.number), append(g.PIDs, RealPID(r.process.PID))
			if r.process.Host != "" {
				g.Hosts = append(g.Hosts, r.process.Host)
			}
		}
		slices.Sort(g.Hosts)
		g.Hosts = slices.Compact(g.Hosts)
		if first.waiting() {
			g.Waits = first.awaited()
		} else {
			g.Doing = first.doing()
		}
		groups = append(groups, g)
	}
	innocent := func(g Group) int {
		if culprits[g.Ranks[0]] {
			return 0
		}
		return 1
	}
	slices.SortStableFunc(groups, func(a, b Group) int { return innocent(a) - innocent(b) })
	return groups
}

// FormatRanks writes sorted numbers as "rank 2" or "ranks 0-1,3-7".
func FormatRanks(numbers []int) string {
	const most = 12
	var spans []string
	for start := 0; start < len(numbers); {
		end := start
		for end+1 < len(numbers) && numbers[end+1]-numbers[end] <= 1 {
			end++
		}
		if len(spans) == most {
			spans = append(spans, fmt.Sprintf("... (%d in all)", len(numbers)))
			break
		}
		span := strconv.Itoa(numbers[start])
		if numbers[end] != numbers[start] {
			span += "-" + strconv.Itoa(numbers[end])
		}
		spans, start = append(spans, span), end+1
	}
	if len(numbers) == 1 {
		return "rank " + spans[0]
	}
	return "ranks " + strings.Join(spans, ",")
}

// RanksWithVerb makes ranks the subject of a sentence: "rank 2 waits", "ranks 0-1 wait".
func RanksWithVerb(numbers []int, singular, plural string) string {
	if len(numbers) == 1 {
		return FormatRanks(numbers) + " " + singular
	}
	return FormatRanks(numbers) + " " + plural
}
