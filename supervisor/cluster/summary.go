package cluster

import (
	"hash/maphash"
	"slices"
	"sync"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
)

// Summary is a sample as it travels. Ranks mostly stand at the same place, so each stack goes once.
type Summary struct {
	diagnose.Evidence
	// Whole means that the sample has not been reduced, and Launching that there is none yet.
	Whole, Launching bool
	Work             diagnose.Work
	// Pulse was taken after the sample, so that a step during a look outranks it.
	Pulse NodeStatus
	// Stacks has the frames that were taken out of the threads, and Uses which each thread has, in their order.
	Stacks [][]stacks.Frame
	Uses   []int
}

// pack takes the frames out of the threads.
func pack(sample diagnose.Evidence) Summary {
	s := Summary{Evidence: sample}
	s.Processes = slices.Clone(s.Processes)
	for i, p := range s.Processes {
		s.Processes[i].Threads = slices.Clone(p.Threads)
	}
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

// library holds each stack of one look once, however many nodes send it.
type library struct {
	mu    sync.Mutex
	seed  maphash.Seed
	known map[uint64][]stacks.Frame
}

func newLibrary() *library {
	return &library{seed: maphash.MakeSeed(), known: map[uint64][]stacks.Frame{}}
}

func (l *library) intern(frames []stacks.Frame) []stacks.Frame {
	var hash maphash.Hash
	hash.SetSeed(l.seed)
	for _, frame := range frames {
		maphash.WriteComparable(&hash, frame)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if known := l.known[hash.Sum64()]; slices.Equal(known, frames) {
		return known
	}
	l.known[hash.Sum64()] = frames
	return frames
}

// unpack puts the frames back.
func (l *library) unpack(s *Summary) {
	for i, frames := range s.Stacks {
		s.Stacks[i] = l.intern(frames)
	}
	for _, p := range s.Processes {
		for i := range p.Threads[:min(len(p.Threads), len(s.Uses))] {
			p.Threads[i].Frames, s.Uses = s.Stacks[s.Uses[0]], s.Uses[1:]
		}
	}
}
