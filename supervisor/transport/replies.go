package transport

// This file has the replies whose form on the wire differs from that in node.Service. Their types are exported only
// because net/rpc requires that.

import (
	"slices"

	"stepwatch/probes/stacks"
	"stepwatch/supervisor/node"
)

// noReply is the reply to a call that has no result, since net/rpc needs one. Its value means nothing.
type noReply = bool

// WireStatus is the reply to Status.
type WireStatus struct {
	Status node.Status
	// Secrets are the pieces of the reply's text that are secrets on the agent's node. The leader needs the whole text
	// for its diagnosis, and redacts these pieces afterwards.
	Secrets []string
}

// WireLook is the reply to Look. Most ranks stand at the same line of code, so each different stack is sent once.
type WireLook struct {
	// Look has no frames in its threads.
	Look node.LookReply
	// Stacks has the different stacks.
	Stacks [][]stacks.Frame
	// StackOfThread has an index into Stacks for each thread, in the order of the processes and their threads.
	StackOfThread []int
	// Secrets is as in WireStatus.
	Secrets []string
}

// packLook takes the frames out of the threads. It leaves its argument unchanged.
func packLook(look node.LookReply) WireLook {
	var packed WireLook
	look.Sample.Processes = slices.Clone(look.Sample.Processes)
	for i := range look.Sample.Processes {
		process := &look.Sample.Processes[i]
		process.Threads = slices.Clone(process.Threads)
		for j := range process.Threads {
			packed.addStack(process.Threads[j].Frames)
			process.Threads[j].Frames = nil
		}
	}
	packed.Look = look
	return packed
}

func (w *WireLook) addStack(frames []stacks.Frame) {
	index := slices.IndexFunc(w.Stacks, func(known []stacks.Frame) bool { return slices.Equal(known, frames) })
	if index < 0 {
		index = len(w.Stacks)
		w.Stacks = append(w.Stacks, frames)
	}
	w.StackOfThread = append(w.StackOfThread, index)
}

// unpackLook puts the frames back into the threads.
func unpackLook(packed WireLook) node.LookReply {
	indexes := packed.StackOfThread
	for _, process := range packed.Look.Sample.Processes {
		for i := range min(len(process.Threads), len(indexes)) {
			process.Threads[i].Frames = packed.Stacks[indexes[0]]
			indexes = indexes[1:]
		}
	}
	return packed.Look
}
