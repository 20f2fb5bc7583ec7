package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
)

// unnamed stands for an operation of which only the number is known.
const unnamed = "collective"

// inferPending stands in for the flight recorder where it is missing or switched off: a rank that has
// issued more collectives than the slowest member of a communicator is waiting in the first of those.
func inferPending(byPID map[int]*rank, communicators []nccl.Communicator) {
	everyone := nccl.Communicator{ID: defaultGroup, Counts: map[int]map[string]int64{}}
	for pid, r := range byPID {
		if len(r.Pending) > 0 {
			return
		}
		if count, known := r.Joined[defaultGroup]; known {
			everyone.Counts[pid] = map[string]int64{unnamed: count}
		}
	}
	if len(communicators) == 0 {
		communicators = []nccl.Communicator{everyone}
	}
	for _, c := range communicators {
		var members []int
		lowest := map[string]int64{}
		for pid, counts := range c.Counts {
			if r := byPID[pid]; r != nil {
				members = append(members, r.number)
			}
			for name, count := range counts {
				if low, known := lowest[name]; !known || count < low {
					lowest[name] = count
				}
			}
		}
		memberSet := RankSetOf(members)
		for pid, counts := range c.Counts {
			for _, name := range slices.Sorted(maps.Keys(counts)) {
				if r := byPID[pid]; r != nil && counts[name] > lowest[name] && (name != unnamed || r.kind == onDevice) {
					r.Pending = append(r.Pending, Operation{Group: c.ID, Members: memberSet, Name: name, Number: lowest[name] + 1})
				}
			}
		}
	}
}

// absent returns the live ranks that belong in op and have not issued it. A rank that issued another
// operation in its place has not.
func (s *scene) absent(op Operation) (absent []*rank) {
	if op.P2P {
		return nil
	}
	key := fmt.Sprint(op, op.Members)
	if absent, known := s.absentees[key]; known {
		return absent
	}
	defer func() { s.absentees[key] = absent }()
	var members []*rank
	for number := range op.Members.All() {
		members = append(members, s.ranks[s.indexOf(number):s.indexOf(number+1)]...)
	}
	for _, r := range members {
		i := slices.IndexFunc(r.Pending, func(own Operation) bool {
			return !own.P2P && own.Group == op.Group && own.Number == op.Number
		})
		if i >= 0 && r.Pending[i].Name != op.Name || i < 0 && r.Joined[op.Group] < op.Number {
			absent = append(absent, r)
		}
	}
	return absent
}

// indexOf returns the place in s.ranks of the first whose number is not below the given one.
func (s *scene) indexOf(number int) int {
	i, _ := slices.BinarySearchFunc(s.ranks, number, func(r *rank, number int) int { return r.number - number })
	return i
}

// trace follows the waits through all process groups to the ranks that wait for nobody. It returns
// those, the operation that they missed, and the links that lead there.
func (s *scene) trace() (roots []*rank, missed string, chain []string) {
	blocked, _ := split(s.waiting, func(r *rank) bool { return len(r.Pending) > 0 })
	for _, set := range partition(blocked, func(r *rank) string { return r.Pending[0].String() }) {
		op := set[0].Pending[0]
		absent := s.absent(op)
		if len(absent) == 0 {
			continue
		}
		chain = append(chain, fmt.Sprintf("%s in %s for %s", RanksWithVerb(numbers(set), "waits", "wait"), op, FormatRanks(numbers(absent))))
		if _, apart := split(absent, (*rank).waiting); len(apart) > 0 {
			roots, missed = append(roots, apart...), op.String()
		}
	}
	if len(roots) == 0 { // without counts, all that do not wait are suspects
		sets := partition(s.waiting, (*rank).awaited)
		return s.apart, sets[len(sets)-1][0].awaited(), nil
	}
	isRoot := setOf(roots)
	roots, _ = split(s.ranks, func(r *rank) bool { return isRoot[r] })
	if len(chain) < 2 {
		chain = nil
	}
	return roots, missed, chain[:min(len(chain), maxShown)]
}

func (s *scene) allWaiting() Diagnosis {
	if len(s.apart) > 0 {
		return Diagnosis{}
	}
	operation := func(r *rank) string {
		if r.kind == collective && len(r.Pending) > 0 {
			return r.Pending[0].String()
		}
		return r.awaited()
	}
	sets := partition(s.ranks, func(r *rank) string { return fmt.Sprintln(operation(r), r.spot) })
	d := Diagnosis{Notes: s.communicatorNote(), WaitsForUnseenRanks: !s.complete()}
	if len(sets) == 1 {
		d.Cause, d.Summary = CollectiveHang, fmt.Sprintf("all ranks wait in %s; no single culprit", operation(s.ranks[0]))
		if d.WaitsForUnseenRanks {
			d.Summary = fmt.Sprintf("the ranks on %s wait in %s, perhaps for one on another", s.here(), operation(s.ranks[0]))
		} else {
			d.Notes = append(d.Notes, "if this comes back, check the links between the GPUs, the IOMMU and PCIe ACS")
		}
		return d
	}

	d.Cause = CollectiveMismatch
	sameOperation := len(partition(s.ranks, operation)) == 1
	var parts []string
	for _, set := range sets[:min(len(sets), maxShown)] {
		part := FormatRanks(numbers(set)) + " in " + operation(set[0])
		if sameOperation {
			part += " from " + divergence(set[0], sets)
		}
		parts = append(parts, part)
	}
	d.Summary = strings.Join(parts, ", but ")
	if majority := sets[len(sets)-1]; len(majority) > len(sets[len(sets)-2]) {
		agrees := setOf(majority)
		_, minority := split(s.ranks, func(r *rank) bool { return agrees[r] })
		d.Culprits = numbers(minority)
	} else {
		d.Summary += "; no single culprit"
	}
	if s.complete() && s.deadlocked() {
		d.Proof = d.Summary
	}
	return d
}

// divergence names the innermost frame of r that not all sets of ranks have.
func divergence(r *rank, sets [][]*rank) string {
	for _, frame := range r.thread.Frames[r.outer:] {
		if frame.Function != "" && slices.ContainsFunc(sets, func(set []*rank) bool {
			return !slices.ContainsFunc(set[0].thread.Frames, func(other stacks.Frame) bool {
				return other.Function == frame.Function && other.Line == frame.Line
			})
		}) {
			return frame.String()
		}
	}
	return r.place()
}

// deadlocked reports whether no rank's collective can ever finish. Different call sites prove nothing,
// and neither does a communicator that is being set up, a send or a receive, or data that still moves.
func (s *scene) deadlocked() bool {
	counted, uncounted := split(s.ranks, func(r *rank) bool { return len(r.Pending) > 0 })
	for _, r := range s.ranks {
		if r.kind != collective || r.moving() {
			return false
		}
	}
	if len(uncounted) == 0 {
		// Every rank needs another one to issue something, and none can.
		for _, r := range counted {
			for _, op := range r.Pending {
				if len(s.absent(op)) == 0 {
					return false
				}
			}
		}
		return true
	}
	// All are in blocking collectives, and not in the same. Those in a common one could still finish
	// among themselves, but would be seen to move.
	return !slices.ContainsFunc(s.ranks, func(r *rank) bool { return r.open }) &&
		len(partition(s.ranks, func(r *rank) string { return r.operation })) > 1 &&
		!slices.ContainsFunc(s.ranks, func(r *rank) bool { return !strings.HasPrefix(r.operation, "MPI_") })
}

// moving reports whether a rank was caught copying or reducing. glibc keeps its memcpy's name to itself.
func (r *rank) moving() bool {
	for i, frame := range r.thread.Frames[:min(3, len(r.thread.Frames))] {
		nameless := i == 0 && frame.Function == "" && strings.Contains(frame.File, "/libc.so") && len(r.thread.Samples) > 0
		if transferring.Matches(frame.Function) || nameless {
			return true
		}
	}
	return false
}

// communicatorNote warns of a known way to deadlock NCCL. Each communicator has one service thread.
func (s *scene) communicatorNote() []string {
	count := 0
	for _, thread := range s.ranks[0].process.Threads {
		if slices.ContainsFunc(thread.Frames, func(f stacks.Frame) bool { return f.Function == "ncclProxyService" }) {
			count++
		}
	}
	if count < 2 {
		return nil
	}
	return []string{fmt.Sprintf("rank %d has %d NCCL communicators; using them in different orders on different ranks deadlocks", s.ranks[0].number, count)}
}
