package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"stepwatch/launcher"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
)

// pidBits holds any pid of Linux. In the evidence of many nodes, the bits above tell the nodes apart.
const pidBits = 22

// RealPID returns a pid of such evidence as its own node knows it.
func RealPID(pid int) int { return pid & (1<<pidBits - 1) }

// add joins the evidence of one node, the nth, to that of the job. skew is our clock less the node's.
func (e *Evidence) add(n int, host string, skew time.Duration, part Evidence) {
	apart := func(pid int) int { return n<<pidBits | pid }
	for _, p := range part.Processes {
		p.PID, p.Parent, p.Host = apart(p.PID), apart(p.Parent), host
		e.Processes = append(e.Processes, p)
	}
	for pid, insight := range part.PythonStates {
		e.PythonStates[apart(pid)] = insight
	}
	for pid, device := range part.Devices {
		e.Devices[apart(pid)] = device
	}
	for _, c := range part.Communicators {
		counts := map[int]map[string]int64{}
		for pid, count := range c.Counts {
			counts[apart(pid)] = count
		}
		e.Communicators = append(e.Communicators, nccl.Communicator{ID: c.ID, Counts: counts})
	}
	for _, d := range part.RankExits {
		d.PID, d.Time, d.Host = apart(d.PID), d.Time.Add(skew), host
		e.RankExits = append(e.RankExits, d)
	}
	e.WorldSize, e.Errors, e.Outputs = max(e.WorldSize, part.WorldSize), append(e.Errors, part.Errors...), append(e.Outputs, part.Outputs...)
	e.OutputBlocked, e.Fault = e.OutputBlocked || part.OutputBlocked, cmp.Or(e.Fault, part.Fault.On(host))
	maps.Copy(e.Phases, part.Phases)
}

// Essentials returns a copy of a node's evidence with no more than a diagnosis can use: all of its ranks'
// main threads, and of the rest what a rank may be waiting for.
func (r *Rules) Essentials(e Evidence) Evidence {
	const inner, outer = 192, 64 // frames
	owner, processes := owners(e.Processes), slices.Clone(e.Processes)
	for i, p := range processes {
		var threads []stacks.Thread
		for j, thread := range p.Threads {
			k := stanceOf(thread).kind
			own := slices.ContainsFunc(thread.Frames, func(f stacks.Frame) bool { return !f.Native && isOwn(f) })
			if j > 0 && !own && k != aborting && k != locking && k != onStorage {
				continue
			}
			if thread.Frames = slices.Clone(thread.Frames); owner[p.PID] == 0 {
				thread.Frames = nil
			} else if len(thread.Frames) > inner+outer {
				thread.Frames = slices.Delete(thread.Frames, inner, len(thread.Frames)-outer)
			}
			for at := range thread.Frames {
				thread.Frames[at].Locals = 0
			}
			if thread.Samples != nil {
				thread.Samples = [][]uint64{{}} // that it was running
			}
			threads = append(threads, thread)
		}
		processes[i].Threads, processes[i].Usage = threads, stacks.Usage{}
	}
	e.Processes = processes
	const maxErrors = 8
	e.Errors = slices.DeleteFunc(slices.Clone(e.Errors), func(line ErrorLine) bool { return line.Rank == launcher.NoRank })
	e.Errors = e.Errors[max(len(e.Errors)-maxErrors, 0):]
	return e
}

// FormatNodes writes sorted names as "gpu01", or "gpu01, gpu02 and 7 more".
func FormatNodes(names []string) string {
	if len(names) > maxShown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:maxShown-1], ", "), len(names)-maxShown+1)
	}
	return strings.Join(names, ", ")
}

// Vanished explains a job that has lost the stepwatch of some nodes, and with it their ranks.
func Vanished(nodes []string) Diagnosis {
	return Diagnosis{
		Cause: NodeLost, Culprits: []int{}, Groups: []Group{}, Node: nodes[0],
		Summary: "stepwatch was killed on " + FormatNodes(nodes) + ", and its ranks with it",
	}
}

// nodeLost holds a node that does not answer against the job, unless a rank that we can see is to blame.
// That is no proof: it may be a short partition, or only our agent that is stopped.
func (s *scene) nodeLost() (d Diagnosis) {
	switch {
	case len(s.SilentNodes) > 0 && (len(s.waiting) > 0 && len(s.apart) == 0 || len(s.ranks) == 0):
		d = Diagnosis{Cause: NodeLost, Node: s.SilentNodes[0], Summary: "no word from " + FormatNodes(s.SilentNodes)}
		d.WaitsForUnseenRanks = s.RanksOutOfSight && len(s.ranks) == 0 // no rank is seen to wait, so the job may be advancing
	case len(s.KilledNodes) > 0 && len(s.apart) == 0:
		d = Vanished(s.KilledNodes)
		d.Proof = d.Summary
	default:
		return d
	}
	seen := setOf(numbers(s.ranks))
	for number := range min(s.WorldSize, maxWorld) {
		if !seen[number] && !s.RanksOutOfSight {
			d.Culprits = append(d.Culprits, number)
		}
	}
	if len(d.Culprits) > 0 {
		d.Summary += " (" + FormatRanks(d.Culprits) + ")"
	}
	return d
}

// hostOf names the node of a rank, if the evidence is of many.
func (s *scene) hostOf(number int) string {
	if i := slices.IndexFunc(s.RankExits, func(d RankExit) bool { return d.Rank == number }); i >= 0 {
		return s.RankExits[i].Host
	}
	if i := slices.IndexFunc(s.Processes, func(p stacks.Process) bool { return p.Rank == number && number != launcher.NoRank }); i >= 0 {
		return s.Processes[i].Host
	}
	return ""
}

func setOf[T comparable](values []T) map[T]bool {
	set := make(map[T]bool, len(values))
	for _, value := range values {
		set[value] = true
	}
	return set
}
