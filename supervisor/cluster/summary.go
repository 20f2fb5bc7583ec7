package cluster

import (
	"slices"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/node"
)

// maxErrors bounds the lines of one node in a summary.
const maxErrors = 8

// Summary is a sample as it travels. Ranks mostly stand at the same place, so each stack goes once.
type Summary struct {
	node.Sample
	Work diagnose.Work
	// Pulse was taken after the sample, so that a step during a look outranks it.
	Pulse Pulse
	// Stacks has the frames that were taken out of the threads, and Uses which each thread has, in their order.
	Stacks [][]stacks.Frame
	Uses   []int
}

// pack keeps of a sample what a diagnosis can use.
func pack(sample node.Sample) Summary {
	s := Summary{Sample: sample}
	s.Evidence = diagnose.Essentials(sample.Evidence)
	s.Errors = slices.DeleteFunc(slices.Clone(s.Errors), func(line diagnose.Line) bool { return line.Rank == probes.NoRank })
	s.Errors = s.Errors[max(len(s.Errors)-maxErrors, 0):]
	for _, p := range s.Processes {
		for i, thread := range p.Threads {
			use := slices.IndexFunc(s.Stacks, func(frames []stacks.Frame) bool { return slices.Equal(frames, thread.Frames) })
			if use < 0 {
				use, s.Stacks = len(s.Stacks), append(s.Stacks, thread.Frames)
			}
			s.Uses, p.Threads[i].Frames = append(s.Uses, use), nil
		}
	}
	return s
}

func (s *Summary) unpack() {
	for _, p := range s.Processes {
		for i := range p.Threads[:min(len(p.Threads), len(s.Uses))] {
			p.Threads[i].Frames, s.Uses = s.Stacks[s.Uses[0]], s.Uses[1:]
		}
	}
}
