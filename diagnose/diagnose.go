package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// scene is the evidence, sorted.
type scene struct {
	Evidence
	ranks []*rank
	// Each live rank either waits for others, or is busy with something of its own.
	waiting, apart []*rank
	absentees      map[string][]*rank // by operation
}

// rules are tried in order. Each gives a diagnosis with no Cause if it does not apply.
var rules = []func(*scene) Diagnosis{
	(*scene).outputBlocked,
	(*scene).nodeLost,
	(*scene).noRanks,
	(*scene).rankDied,
	(*scene).rendezvous,
	(*scene).keptWaiting,
	(*scene).allWaiting,
	(*scene).nobodyWaits,
}

// Stall explains why a job makes no progress.
func (r *Rules) Stall(e Evidence) Diagnosis {
	s := &scene{Evidence: e, ranks: liveRanks(e), absentees: map[string][]*rank{}}
	s.waiting, s.apart = split(s.ranks, (*rank).waiting)
	s.readErrors()
	var d Diagnosis
	for _, rule := range rules {
		if d = rule(s); d.Cause != "" {
			break
		}
	}
	if d.Culprits == nil {
		d.Culprits = []int{}
	}
	if len(d.Culprits) > 0 && d.Node == "" {
		d.Node = s.hostOf(d.Culprits[0])
	}
	// Whoever holds up the ranks that we see may be on a node that we do not.
	d.WaitsForUnseenRanks = d.WaitsForUnseenRanks || e.RanksOutOfSight && (len(s.apart) == 0 || d.Cause == Unknown || d.Cause == RankStuck && len(s.waiting) == 0) && d.Cause != NodeLost && d.Proof == ""
	d.Groups = s.group(setOf(d.Culprits))
	d.Notes = append(d.Notes, s.problems()...)
	// A fault explains a stall only if it holds a rank in the GPU's way, and no other is to blame.
	if e.Fault.Found() && !d.WaitsForUnseenRanks && (d.Cause == DeviceHang || d.Cause == CollectiveHang) {
		d = d.WithFault(e.Fault)
		d.Proof = e.Fault.String()
	}
	return d
}

// SavedStacks explains stacks that were saved by other tools. There is no telling which ranks they leave out.
func (r *Rules) SavedStacks(processes []stacks.Process) Diagnosis {
	d := r.Stall(Evidence{Processes: processes})
	if len(processes) == 1 && d.Cause == CollectiveHang {
		d.Summary = fmt.Sprintf("rank %d waits in %s; only the stacks of the others can show for whom", processes[0].Rank, d.Groups[0].Waits)
	}
	return d
}

// readErrors finds the exception of a rank that has no hook to tell of it. It is on its way out, as
// into MPI_Finalize, while the others still wait for it.
func (s *scene) readErrors() {
	leaving, _ := split(s.apart, func(r *rank) bool { return r.kind == tearingDown && r.Error == "" })
	for _, r := range leaving {
		if r.Error = printedBy(r.number, s.Errors); r.Error == "" && len(s.waiting) > 0 {
			r.Error = printedBy(launcher.NoRank, s.Errors)
		}
	}
}

// complete reports whether every rank of the job is, or was, in sight.
func (s *scene) complete() bool {
	return !s.RanksOutOfSight && len(s.SilentNodes) == 0 && (s.WorldSize <= s.LocalSize || s.WorldSize <= len(numbers(s.ranks))+len(s.dead()))
}

func (s *scene) here() string {
	if len(s.Processes) > 0 && s.Processes[0].Host != "" {
		return "the nodes that have joined"
	}
	return "this node"
}

func (s *scene) outputBlocked() Diagnosis {
	blocked := s.OutputBlocked || slices.ContainsFunc(s.Processes, func(p stacks.Process) bool {
		return slices.ContainsFunc(p.Threads, func(t stacks.Thread) bool {
			return t.Call != nil && t.Call.Name == "write" && !onDisk(t.Call) && slices.Contains(s.Outputs, t.Call.Path)
		})
	})
	if !blocked {
		return Diagnosis{}
	}
	return Diagnosis{Cause: OutputBlocked, Summary: "nobody reads the job's output", WaitsForUser: true}
}

func (s *scene) runs(name lazy.Pattern) string {
	if i := slices.IndexFunc(s.Processes, func(p stacks.Process) bool { return name.Matches(p.Name) }); i >= 0 {
		return s.Processes[i].Name
	}
	return ""
}

func (s *scene) noRanks() Diagnosis {
	if len(s.ranks) > 0 {
		return Diagnosis{}
	}
	if s.RanksOutOfSight {
		return Diagnosis{Cause: Unknown, Summary: "the ranks are out of sight"}
	}
	if launcher := s.runs(remoteLaunchers); launcher != "" {
		return Diagnosis{Cause: Unknown, Summary: "the ranks that " + launcher + " has started are out of sight", WaitsForUnseenRanks: true}
	}
	if first, failed := firstFailure(s.Evidence); failed {
		d := died(first, ", but the launcher has not exited")
		if s.runs(mpiLaunchers) != "" {
			d.Proof = d.Summary
		}
		return d
	}
	if len(s.RankExits) > 0 {
		return Diagnosis{Cause: ExitHang, Summary: "all ranks have ended, but the launcher has not", NoRetryReason: workDone, WaitsForUnseenRanks: !s.complete()}
	}
	return Diagnosis{Cause: Unknown, Summary: "no rank is running"}
}

const workDone = "the work is done, and only the exit hangs"

// dead returns the ranks that should be running on this node and are not.
func (s *scene) dead() (dead []RankExit) {
	known := setOf(numbers(s.ranks))
	add := func(d RankExit) {
		if !known[d.Rank] && (s.WorldSize == 0 || d.Rank < s.WorldSize) {
			dead, known[d.Rank] = append(dead, d), true
		}
	}
	for _, d := range s.RankExits {
		add(d)
	}
	// One that we never saw has died too, unless it may be yet to come, or be there unrecognised.
	breeding := map[int]bool{}
	for _, p := range s.Processes {
		breeding[p.Parent] = breeding[p.Parent] || p.Rank == launcher.NoRank && !isDead(p)
	}
	unsure := slices.ContainsFunc(s.ranks, func(r *rank) bool { return r.kind == meeting || breeding[r.process.Parent] })
	if s.WorldSize <= s.LocalSize && !unsure {
		for number := range s.WorldSize {
			add(RankExit{Rank: number})
		}
	}
	return dead
}

func (s *scene) rankDied() Diagnosis {
	failed, rest := split(s.ranks, func(r *rank) bool { return r.Error != "" })
	e := s.Evidence
	e.RankExits = s.dead()
	for _, r := range failed {
		e.RankExits = append(e.RankExits, RankExit{Rank: r.number, PID: r.process.PID, Error: r.Error})
	}
	aborting, _ := split(s.ranks, func(r *rank) bool { return r.kind == aborting })
	_, idle := split(rest, func(r *rank) bool { return r.waiting() || r.kind == tearingDown })
	first, crashed := firstFailure(e)
	switch {
	case len(e.RankExits) == 0 && len(aborting) == len(s.ranks):
		return Diagnosis{
			Cause:   RankDied,
			Summary: RanksWithVerb(numbers(aborting), "is", "are") + " stuck in an abort after the failure of another rank; only KILL ends that",
		}
	case len(e.RankExits) == 0, !crashed && len(s.waiting) == 0:
		return Diagnosis{}
	case !crashed && len(idle) > 0: // it has finished early, and someone else holds up the rest
		return Diagnosis{}
	case !crashed:
		first = e.RankExits[0]
	}
	var consequence string
	if len(s.waiting) > 0 {
		consequence = fmt.Sprintf("; %s in %s", RanksWithVerb(numbers(s.waiting), "waits", "wait"), s.waiting[0].awaited())
	} else if len(rest) == 0 {
		consequence = ", and cannot exit"
	}
	d := died(first, consequence)
	// Ranks that can do without the dead one may be waiting for a live one that we cannot see.
	if len(idle) == 0 && len(s.waiting) > 0 && (crashed || s.complete()) {
		d.Proof = d.Summary
	}
	return d
}

func (s *scene) rendezvous() Diagnosis {
	meeting, _ := split(s.waiting, func(r *rank) bool { return r.kind == meeting })
	if len(meeting) == 0 || len(s.apart) > 0 {
		return Diagnosis{}
	}
	world, present, doubled := s.WorldSize, map[int]bool{}, []int{}
	for _, r := range s.ranks {
		number := r.number
		if r.Rendezvous != nil {
			number, world = r.Rendezvous.Rank, max(world, r.Rendezvous.World)
		}
		if present[number] && !slices.Contains(doubled, number) {
			doubled = append(doubled, number)
		}
		present[number] = true
	}
	var missing []int
	for number := range min(world, maxWorld) {
		if !present[number] {
			missing = append(missing, number)
		}
	}
	slices.Sort(doubled)
	var faults []string
	if len(doubled) > 0 {
		faults = append(faults, RanksWithVerb(doubled, "has", "have")+" been started more than once")
	}
	if len(missing) > 0 {
		faults = append(faults, fmt.Sprintf("%s of %d missing on %s", FormatRanks(missing), world, s.here()))
	}
	if len(faults) == 0 {
		if len(meeting) < len(s.ranks) {
			return Diagnosis{}
		}
		faults = []string{"all ranks are there, so check the address and the port; no single culprit"}
	}
	culprits := slices.Concat(doubled, missing)
	slices.Sort(culprits)
	return Diagnosis{Cause: Rendezvous, Culprits: culprits, Summary: meeting[0].awaited() + " cannot finish: " + strings.Join(faults, ", and ")}
}

// maxWorld bounds the lists that a nonsensical world size could ask for.
const maxWorld = 1 << 20

// keptWaiting covers ranks that wait while others do something else.
func (s *scene) keptWaiting() Diagnosis {
	if len(s.waiting) == 0 || len(s.apart) == 0 {
		return Diagnosis{}
	}
	culprits, missed, chain := s.trace()
	d := s.blame(culprits, "never joined "+missed)
	if d.Cause == RankStuck && s.waiting[0].kind == meeting {
		d.Cause = Rendezvous
	}
	d.Notes = append(d.Notes, chain...)
	return d
}

func (s *scene) nobodyWaits() Diagnosis {
	leaving, staying := split(s.ranks, func(r *rank) bool { return r.kind == tearingDown && !r.stopped() })
	if len(staying) == 0 {
		return Diagnosis{
			Cause: ExitHang, NoRetryReason: workDone, WaitsForUnseenRanks: !s.complete(),
			Summary: fmt.Sprintf("%s finished, but cannot get out of %s", RanksWithVerb(numbers(leaving), "has", "have"), leaving[0].doing()),
		}
	}
	explained, _ := split(staying, func(r *rank) bool { return r.stopped() || obstacleOf(r).cause != RankStuck })
	switch {
	case len(explained) > 0:
		return s.blame(explained, "")
	case len(staying) == 1 || len(leaving) > 0:
		return s.blame(staying, "")
	}
	return Diagnosis{Cause: Unknown, Summary: "no rank advances, and none waits for another; no single culprit"}
}

// problems tells of stacks that could not be read.
func (s *scene) problems() (notes []string) {
	troubled, _ := split(s.ranks, func(r *rank) bool { return r.process.Problem != "" })
	for _, set := range partition(troubled, func(r *rank) string { return r.process.Problem }) {
		notes = append(notes, FormatRanks(numbers(set))+": "+set[0].process.Problem)
	}
	return notes[:min(len(notes), maxShown)]
}
