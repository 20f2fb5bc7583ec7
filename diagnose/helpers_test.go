package diagnose

import (
	"fmt"
	"strings"

	"stepwatch/probes/stacks"
)

// These are stacks in the form that thread takes.
const (
	inCUDA       = "@libcuda.so.1 cudaStreamSynchronize@libcudart.so.12 step@train.py"
	asleep       = "nanosleep@libc.so.6 load@data.py"
	allreduce    = "poll@libc.so.6 MPI_Allreduce@libmpi.so.40 main@solver"
	barrier      = "poll@libc.so.6 MPI_Barrier@libmpi.so.40 main@solver"
	finalizing   = "MPI_Finalize@libmpi.so.40"
	aborting     = "ncclCommAbort@libnccl.so.2"
	inRendezvous = "init_process_group@distributed_c10d.py"
	atPrompt     = "cmdloop@cmd.py"
)

// lostPeer is what a rank prints after another rank has failed.
const lostPeer = "RuntimeError: Connection closed by peer"

// thread returns a sleeping thread. stack lists the frames as "function@file", with the innermost frame first.
func thread(stack string) stacks.Thread {
	t := stacks.Thread{ID: 1, State: "S"}
	for word := range strings.FieldsSeq(stack) {
		function, file, _ := strings.Cut(word, "@")
		frame := stacks.Frame{Function: function, File: file, Native: !strings.HasSuffix(file, ".py")}
		t.Frames = append(t.Frames, frame)
	}
	return t
}

// job returns the evidence of a job with one rank for each stack. Rank n has the pid 100+n.
func job(mainStacks ...string) Sample {
	e := Sample{PythonStates: map[int]PythonState{}}
	for rank, stack := range mainStacks {
		p := stacks.Process{PID: 100 + rank, Rank: rank, Name: "python", State: "S"}
		p.Threads = []stacks.Thread{thread(stack)}
		e.Processes = append(e.Processes, p)
	}
	return e
}

func (e Sample) with(change func(*Sample)) Sample {
	change(&e)
	return e
}

func (e Sample) withPending(op Operation, ranks ...int) Sample {
	for _, rank := range ranks {
		e.PythonStates[100+rank] = PythonState{Pending: []Operation{op}}
	}
	return e
}

func (e Sample) withSizes(worldSize, localSize int) Sample {
	e.WorldSize = worldSize
	e.LocalSize = localSize
	return e
}

func operation(name, group string, number int64, members ...int) Operation {
	return Operation{Name: name, Group: group, Number: number, Members: RankSetOf(members)}
}

// describe writes a diagnosis as "cause [culprits] flags: summary".
func describe(d Diagnosis) string {
	text := fmt.Sprint(d.Cause, " ", d.Culprits)
	if d.Node != "" {
		text += " on " + d.Node
	}
	if d.Proof != "" {
		text += " proven"
	}
	if d.WaitsForUnseenRanks {
		text += " unseen-ranks"
	}
	if d.WaitsForUser {
		text += " waits-for-user"
	}
	if d.Transient {
		text += " transient"
	}
	if d.NoRetryReason != "" {
		text += " no-retry"
	}
	return text + ": " + d.Summary
}
