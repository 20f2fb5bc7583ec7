package diagnose

import (
	"fmt"
	"path"
	"strings"

	"stepwatch/probes/stacks"
)

// This file explains a hang from saved stacks, by the rules for a live stall.

// explainByStacksOrRecordings applies if there are stacks or flight recorders. The timeouts of many ranks say more than
// the stack of one rank that waits.
func (j *savedJob) explainByStacksOrRecordings() Diagnosis {
	if len(j.Recordings) > 0 {
		return j.explainByRecordings()
	}
	if len(j.ToolStacks) == 0 {
		return Diagnosis{}
	}
	d := j.explainStacks(j.ToolStacks)
	if byTimeouts := j.explainTimeout(); (len(d.Culprits) == 0 || j.RanksAreGuessed) && len(byTimeouts.Culprits) > 0 {
		byTimeouts.Groups = d.Groups
		return byTimeouts
	}
	return d
}

// explainInterruptedRanks applies if a user has ended the job with Ctrl-C, which prints where each rank was.
func (j *savedJob) explainInterruptedRanks() Diagnosis {
	if _, interrupted := j.firstLine(isInterrupt); !interrupted {
		return Diagnosis{}
	}
	if len(j.TracebackStacks) == 0 {
		return j.cancelled("the job was interrupted, as by Ctrl-C")
	}
	d := j.explainStacks(j.TracebackStacks)
	d.Notes = append(d.Notes, "the job was interrupted, as by Ctrl-C; the diagnosis assumes that the job was hanging")
	return d
}

func (j *savedJob) explainByTracebacks() Diagnosis {
	if len(j.TracebackStacks) == 0 || j.LastStep.Set { // Libraries print stacks with their warnings too.
		return Diagnosis{}
	}
	return j.explainStacks(j.TracebackStacks)
}

func (j *savedJob) explainStacks(processes []stacks.Process) Diagnosis {
	ranks := filter(processes, isRank)
	if len(ranks) == 0 {
		const summary = "these are the stacks of a launcher, which only waits for its ranks; dump the ranks' stacks"
		return Diagnosis{Cause: Unknown, Summary: summary}
	}
	d := j.rules.Stall(Sample{Processes: processes})
	if len(ranks) == 1 && d.HasWaitingRanks() && d.Cause != RankDied {
		d.Culprits = []int{}
		d.Notes = nil
		group := d.Groups[0]
		if class := j.rules.classifyStack(group.Frames); class.operation == "" && class.doing() != "" {
			group.Waits = class.doing()
		}
		d.Summary = fmt.Sprintf("rank %d waits in %s%s; add the other ranks' stacks to find the rank that it waits for",
			ranks[0].Rank, group.Waits, at(group.Location))
		return d
	}
	if d.Cause == RankStuck && len(d.Culprits) > 0 && d.Groups[0].Location == "" {
		d.Summary += describePlace(d.Culprits, j.rules.innermostLibraryCall(d.Groups[0].Frames))
	}
	return withRanksLackingStacks(d, ranks)
}

// innermostLibraryCall names the innermost function that is not the system's, for a stack with no frame of the user's.
func (r *Rules) innermostLibraryCall(frames []stacks.Frame) string {
	for _, frame := range frames {
		isOfSystem := r.patterns.interpreterLibrary.Matches(path.Base(frame.File)) ||
			r.patterns.systemSource.Matches(frame.File) && frame.Line > 0 || strings.HasPrefix(frame.Function, "std::")
		if frame.Function != "" && !isOfSystem && !strings.HasPrefix(frame.Function, "_") {
			return frame.String()
		}
	}
	return ""
}

// withRanksLackingStacks adds a note about the ranks that have no stack. If all other ranks wait in one collective, and
// only a few ranks lack a stack, those few become the culprits.
func withRanksLackingStacks(d Diagnosis, ranks []stacks.Process) Diagnosis {
	var withStack []int
	for _, p := range ranks {
		withStack = append(withStack, p.Rank)
	}
	hasStack := setOf(withStack)
	lacking := filter(withGapsFilled(withStack), func(rank int) bool { return !hasStack[rank] })
	switch {
	case len(lacking) == 0 || len(withStack) == 1:
	case d.Cause == CollectiveHang && len(d.Culprits) == 0 && len(lacking) < len(withStack):
		d.Cause = RankStuck
		d.Culprits = lacking
		d.Notes = nil
		d.Summary = fmt.Sprintf("%s in %s%s; there is no stack of %s, which may not have joined",
			RanksWithVerb(sortedSet(withStack), "waits", "wait"), d.Groups[0].Waits, at(d.Groups[0].Location),
			FormatRanks(lacking))
	default:
		d.Notes = append(d.Notes, "there is no stack of "+FormatRanks(lacking))
	}
	return d
}
