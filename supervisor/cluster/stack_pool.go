package cluster

import (
	"hash/maphash"
	"slices"
	"sync"

	"stepwatch/probes/stacks"
)

// stackPool holds each stack of one look once, however many nodes send that stack. It is safe for concurrent use.
type stackPool struct {
	seed   maphash.Seed
	mu     sync.Mutex
	byHash map[uint64][]stacks.Frame
}

func newStackPool() *stackPool {
	return &stackPool{seed: maphash.MakeSeed(), byHash: map[uint64][]stacks.Frame{}}
}

// share replaces the frames of the threads of one node with the pool's equal frames.
func (p *stackPool) share(processes []stacks.Process) {
	// The transport gives all equal stacks of a node the same list, so each list needs to be looked up only once.
	pooledByFirstFrame := map[*stacks.Frame][]stacks.Frame{}
	for _, process := range processes {
		for i, thread := range process.Threads {
			if len(thread.Frames) == 0 {
				continue
			}
			first := &thread.Frames[0]
			if pooledByFirstFrame[first] == nil {
				pooledByFirstFrame[first] = p.intern(thread.Frames)
			}
			process.Threads[i].Frames = pooledByFirstFrame[first]
		}
	}
}

func (p *stackPool) intern(frames []stacks.Frame) []stacks.Frame {
	var hash maphash.Hash
	hash.SetSeed(p.seed)
	for _, frame := range frames {
		maphash.WriteComparable(&hash, frame)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	known := p.byHash[hash.Sum64()]
	if slices.Equal(known, frames) {
		return known
	}
	p.byHash[hash.Sum64()] = frames
	return frames
}
