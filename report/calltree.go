package report

import (
	"slices"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// These limits bound the size of a call tree.
const (
	maxTreeGroups = 64
	maxTreeDepth  = 200
)

// branch is one node of the tree in which the HTML page merges the stacks of all ranks.
type branch struct {
	// Ranks names the ranks whose stacks pass through the branch.
	Ranks string
	// Frames are the calls that those ranks have in common, outermost first.
	Frames []stacks.Frame
	// OnlyCulprits means that all of those ranks are culprits.
	OnlyCulprits bool
	// HasCulprit means that at least one of those ranks is a culprit.
	HasCulprit bool
	// Children continue the stacks from the point at which they differ.
	Children []branch
}

// partialStack is the part of a group's stack that has yet to be put into the tree.
type partialStack struct {
	ranks []int
	// frames has the outermost call first.
	frames []stacks.Frame
}

// nextCall returns the text of the stack's outermost frame, or "" if no frame is left.
func (s partialStack) nextCall() string {
	if len(s.frames) == 0 {
		return ""
	}
	return s.frames[0].String()
}

// callTree merges the stacks of an incident's groups, and returns the roots of the tree.
func callTree(incident record.Incident) []branch {
	isUnnamed := func(frame stacks.Frame) bool { return frame.Function == "" }
	var all []partialStack
	for _, group := range firstN(incident.Groups, maxTreeGroups) {
		frames := slices.DeleteFunc(slices.Clone(group.Frames), isUnnamed)
		if len(frames) > maxTreeDepth {
			frames = slices.Replace(frames, maxTreeDepth/2, len(frames)-maxTreeDepth/2, stacks.Frame{Function: "..."})
		}
		slices.Reverse(frames)
		all = append(all, partialStack{ranks: group.Ranks, frames: frames})
	}
	return buildBranches(all, slices.Sorted(slices.Values(incident.Culprits)))
}

// buildBranches returns one branch for each distinct next call of some stacks, in the order of the stacks.
func buildBranches(remaining []partialStack, sortedCulprits []int) []branch {
	var branches []branch
	for len(remaining) > 0 {
		call := remaining[0].nextCall()
		var matching, others []partialStack
		for _, stack := range remaining {
			if stack.nextCall() == call {
				matching = append(matching, stack)
			} else {
				others = append(others, stack)
			}
		}
		branches = append(branches, buildBranch(matching, sortedCulprits))
		remaining = others
	}
	return branches
}

// buildBranch returns the branch for some stacks that have the same next call. It consumes the stacks.
func buildBranch(members []partialStack, sortedCulprits []int) branch {
	var ranks []int
	for _, stack := range members {
		ranks = append(ranks, stack.ranks...)
	}
	slices.Sort(ranks)
	culprits := 0
	for _, rank := range ranks {
		if _, isCulprit := slices.BinarySearch(sortedCulprits, rank); isCulprit {
			culprits++
		}
	}
	result := branch{Ranks: diagnose.FormatRanks(ranks), OnlyCulprits: culprits == len(ranks), HasCulprit: culprits > 0}

	for shareNextCall(members) {
		result.Frames = append(result.Frames, members[0].frames[0])
		for i := range members {
			members[i].frames = members[i].frames[1:]
		}
	}
	if slices.ContainsFunc(members, func(stack partialStack) bool { return len(stack.frames) > 0 }) {
		result.Children = buildBranches(members, sortedCulprits)
	}
	return result
}

// shareNextCall reports whether all stacks have a next call, and that call is the same in all of them.
func shareNextCall(members []partialStack) bool {
	call := members[0].nextCall()
	differs := func(stack partialStack) bool { return stack.nextCall() != call }
	return call != "" && !slices.ContainsFunc(members, differs)
}
