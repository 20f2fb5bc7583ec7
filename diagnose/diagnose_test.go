package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
)

// The causes are tested on real jobs in e2e. These are the cases that need a GPU or several nodes, and
// those in which a proof would be wrong.

// thread takes frames as "function@file", innermost first.
func thread(frames string) stacks.Thread {
	t := stacks.Thread{ID: 1, State: "S"}
	for word := range strings.FieldsSeq(frames) {
		function, file, _ := strings.Cut(word, "@")
		t.Frames = append(t.Frames, stacks.Frame{Function: function, File: file, Native: !strings.HasSuffix(file, ".py")})
	}
	return t
}

func job(frames ...string) Evidence {
	e := Evidence{PythonStates: map[int]PythonState{}}
	for rank, text := range frames {
		e.Processes = append(e.Processes, stacks.Process{PID: 100 + rank, Rank: rank, State: "S", Threads: []stacks.Thread{thread(text)}})
	}
	return e
}

func (e Evidence) pending(rank int, ops ...Operation) Evidence {
	e.PythonStates[100+rank] = PythonState{Pending: ops}
	return e
}

func (e Evidence) with(change func(*Evidence)) Evidence {
	change(&e)
	return e
}

const (
	inSync    = "@libcuda.so.1 cudaStreamSynchronize@libcudart.so.12 step@train.py"
	asleep    = "nanosleep@libc.so.6 load@data.py"
	allreduce = "poll@libc.so.6 MPI_Allreduce@libmpi.so.40 main@solver"
	barrier   = "poll@libc.so.6 MPI_Barrier@libmpi.so.40 main@solver"
)

func op(name, group string, number int64, members ...int) Operation {
	return Operation{Name: name, Group: group, Number: number, Members: RankSetOf(members)}
}

func TestStall(t *testing.T) {
	reduce := op("all_reduce", "0", 73001, 0, 1, 2)
	for _, c := range []struct {
		name     string
		evidence Evidence
		want     string
	}{
		{"a queued collective", job(inSync, inSync, asleep).pending(0, reduce).pending(1, reduce), "rank-stuck [2]: rank 2 never joined all_reduce #73001"},
		{"the rank that hangs on its GPU", job(inSync, inSync, inSync).pending(0, reduce).pending(1, reduce), "device-hang [2]: rank 2 is stuck in cudaStreamSynchronize, and never joined all_reduce #73001"},
		{"all have joined", job(inSync, inSync, inSync).pending(0, reduce).pending(1, reduce).pending(2, reduce), "collective-hang []: all ranks wait in all_reduce #73001; no single culprit"},
		{"an idle rank outside the group", job(inSync, asleep, asleep).pending(0, op("broadcast", "3", 5, 0, 2)), "rank-stuck [2]: rank 2 never joined broadcast #5 of group 3"},
		{"NCCL's own counts", job(inSync, asleep).with(func(e *Evidence) {
			e.Communicators = []nccl.Communicator{{ID: "0xab", Counts: map[int]map[string]int64{100: {"AllReduce": 12}, 101: {"AllReduce": 9}}}}
		}), "rank-stuck [1]: rank 1 never joined AllReduce #10 of group 0xab"},
		{"the flight recorder switched off", job(inSync, asleep).with(func(e *Evidence) {
			e.PythonStates = map[int]PythonState{100: {Joined: map[string]int64{"0": 12}}, 101: {Joined: map[string]int64{"0": 9}}}
		}), "rank-stuck [1]: rank 1 never joined collective #10"},
		{"crossed groups", job(inSync, inSync).pending(0, op("all_reduce", "1", 2, 0, 1)).pending(1, op("all_reduce", "2", 2, 0, 1)), "collective-mismatch [] proven"},
		{"a slow collective that another waits behind", job(inSync, inSync, inSync).pending(0, op("all_gather", "1", 2, 0, 1)).pending(1, op("all_gather", "1", 2, 0, 1)).pending(2, reduce), "collective-mismatch [2]:"},
		{"call sites alone", job("MPI_Allreduce@libmpi.so.40 a@solver", allreduce, allreduce), "collective-mismatch [0]: rank 0 in MPI_Allreduce from a (solver), but ranks 1-2 in MPI_Allreduce from main (solver)"},
		{"different operations", job(barrier, allreduce, allreduce), "collective-mismatch [0] proven"},
		{"data on the move", job(barrier, "memcpy@libc.so.6 "+allreduce, allreduce), "collective-mismatch [0]:"},
		{"a receive", job("MPI_Recv@libmpi.so.40 main@solver", allreduce, allreduce), "collective-mismatch [0]:"},
		{"a communicator being set up", job("ncclCommInitRank@libnccl.so.2 main@solver", allreduce, allreduce), "collective-mismatch [0]:"},
		{"ranks on other nodes", job(barrier, allreduce, allreduce).with(func(e *Evidence) { e.WorldSize, e.LocalSize = 6, 3 }), "collective-mismatch [0] elsewhere:"},
		{"waiting for other nodes", job(allreduce, allreduce).with(func(e *Evidence) { e.WorldSize, e.LocalSize = 4, 2 }), "collective-hang [] elsewhere:"},
		{"finished before other nodes", job("MPI_Finalize@libmpi.so.40").with(func(e *Evidence) { e.WorldSize, e.LocalSize = 2, 1 }), "exit-hang [] elsewhere:"},
		{"a rendezvous with other nodes", job("init_process_group@distributed_c10d.py").with(func(e *Evidence) { e.WorldSize, e.LocalSize = 2, 1 }), "rendezvous [1]:"},
		{"a rank that is done, and one that is late", job(allreduce, asleep).with(func(e *Evidence) { e.RankExits = []RankExit{{Rank: 2, PID: 9}} }), "rank-stuck [1]:"},
		{"a rank that is missing", job(allreduce, allreduce).with(func(e *Evidence) { e.WorldSize, e.LocalSize = 3, 3 }), "rank-died [2] proven"},
		{"a rank that may be there", job(allreduce, allreduce, asleep).with(func(e *Evidence) { e.WorldSize, e.LocalSize, e.Processes[2].Rank = 3, 3, -1 }), "collective-hang []:"},
		{"an error that was survived", job(allreduce, asleep).with(func(e *Evidence) { e.PythonStates[101] = PythonState{Error: "AssertionError: "} }), "rank-stuck [1]:"},
		{"victims alone", job("ncclCommAbort@libnccl.so.2", "ncclCommAbort@libnccl.so.2"), "rank-died []: ranks 0-1 are stuck in an abort"},
		{"srun", Evidence{Processes: []stacks.Process{{PID: 1, Name: "srun", Rank: -1}}}, "unknown [] elsewhere:"},
		{"a prompt with a person at it", job("cmdloop@cmd.py").with(func(e *Evidence) { e.Interactive = true }), "input-wait [0] held-up:"},
	} {
		d := NewRules().Stall(c.evidence)
		got := fmt.Sprint(d.Cause, " ", d.Culprits)
		for label, set := range map[string]bool{" proven": d.Proof != "", " elsewhere": d.WaitsForUnseenRanks, " held-up": d.WaitsForUser} {
			if set {
				got += label
			}
		}
		if got += ": " + d.Summary; !strings.HasPrefix(got, c.want) {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
	}
}

func TestSeveralCommunicatorsAreMentioned(t *testing.T) {
	e := job(allreduce, barrier)
	for count, want := range []string{"", "", "rank 0 has 2 NCCL communicators"} {
		if notes := strings.Join(NewRules().Stall(e).Notes, ""); !strings.HasPrefix(notes, want) || (notes == "") != (want == "") {
			t.Errorf("with %d communicators the notes are %q", count, notes)
		}
		e.Processes[0].Threads = append(e.Processes[0].Threads, thread("poll@libc.so.6 ncclProxyService@libnccl.so.2"))
	}
}

func TestExit(t *testing.T) {
	const victim = "RuntimeError: Connection closed by peer"
	for _, c := range []struct {
		name     string
		evidence Evidence
		want     string
	}{
		{"a victim that ends first", Evidence{RankExits: []RankExit{{Rank: 0, PID: 1, Error: victim}, {Rank: 1, PID: 2, Error: "KeyError: 1"}}}, "crash [1] rank 1 failed with KeyError: 1"},
		{"a clean exit that the others did not expect", Evidence{RankExits: []RankExit{{Rank: 1, PID: 2}, {Rank: 0, PID: 1, Error: victim}}}, "rank-died [1] rank 1 has exited"},
		{"sys.exit, and the launcher's clean-up", Evidence{
			RankExits: []RankExit{{Rank: 1, PID: 2}, {Rank: 0, PID: 1, Sudden: true}}, Errors: []ErrorLine{{-1, "failed (exitcode: 3) local_rank: 1 (pid: 2) of binary"}},
		}, "rank-died [1] rank 1 died with exit code 3"},
		{"lines alone", Evidence{Errors: []ErrorLine{{0, victim}, {2, "torch.OutOfMemoryError: CUDA out of memory."}}}, "oom [2] rank 2 failed with torch.OutOfMemoryError"},
		{"the hint about assertions", Evidence{Errors: []ErrorLine{{-1, "RuntimeError: unspecified launch failure; enable device-side assertions"}}}, "crash [] the job ended with exit code 1: RuntimeError"},
		{"a real assertion", Evidence{Errors: []ErrorLine{{0, "RuntimeError: CUDA error: device-side assert triggered"}}}, "crash [0] a kernel's assertion has failed"},
	} {
		d := NewRules().Crash(c.evidence, "exit code 1")
		if got := fmt.Sprint(d.Cause, " ", d.Culprits, " ", d.NoRetryReason, d.Summary); !strings.HasPrefix(got, c.want) {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
	}
}

func TestRanks(t *testing.T) {
	var even []int
	for n := range 4000 {
		even = append(even, 2*n)
	}
	for want, numbers := range map[string][]int{
		"rank 2": {2}, "ranks 0-1,3-7": {0, 1, 3, 4, 5, 6, 7}, "ranks 0,2,4,6,8,10,12,14,16,18,20,22,... (4000 in all)": even,
	} {
		if got := FormatRanks(numbers); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestEveryPatternOfTheTablesCompiles(t *testing.T) {
	for _, s := range signatures {
		if file, function := s.file.Matches("\x00"), s.function.Matches("\x00"); file && function {
			t.Errorf("a signature of kind %d matches anything", s.kind)
		}
	}
	if class := classOf("\x00"); class.pattern != nil {
		t.Errorf("%s matches anything", class.pattern())
	}
}

func BenchmarkStallOfDeepStacks(b *testing.B) {
	e := job(slices.Repeat([]string{asleep + strings.Repeat(" visit@tree.py", 10000)}, 8)...)
	for b.Loop() {
		NewRules().Stall(e)
	}
}
