package node

import (
	"maps"
	"strings"
	"testing"

	"stepwatch/internal/proc"
	"stepwatch/probes/inspect"
	"stepwatch/probes/stacks"
)

func TestRanksWithoutVariables(t *testing.T) {
	type process struct {
		pid, parent int
		environ     string
		isSpawned   bool
	}
	const task = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
	for name, c := range map[string]struct {
		processes []process
		want      map[int]int
	}{
		"spawn, with a resource tracker and a loader's worker": {
			[]process{{10, 1, task, false}, {11, 10, task, false}, {12, 10, task, true}, {13, 10, task, true},
				{14, 12, task, true}},
			map[int]int{12: 2, 13: 3},
		},
		"spawn inside a rank of torchrun": {
			[]process{{10, 1, "RANK=1", false}, {11, 10, "RANK=1", true}}, map[int]int{},
		},
		"Lightning": {
			[]process{{10, 1, task, false}, {11, 10, "LOCAL_RANK=1", false}, {12, 11, "LOCAL_RANK=1", false}},
			map[int]int{10: 0},
		},
		"torchrun without its first rank": {
			[]process{{10, 1, task, false}, {11, 10, "RANK=1 LOCAL_RANK=1", false}}, map[int]int{},
		},
	} {
		var programs []inspect.Program
		snapshots := make([]stacks.Process, len(c.processes))
		for i, p := range c.processes {
			process := proc.Process{PID: p.pid, Parent: p.parent}
			programs = append(programs, inspect.Program{Process: process, Environ: strings.Fields(p.environ)})
			if p.isSpawned {
				entry := stacks.Frame{Function: "_wrap", File: "/lib/torch/multiprocessing/spawn.py"}
				snapshots[i].Threads = []stacks.Thread{{Frames: []stacks.Frame{entry}}}
			}
		}
		if got := ranksWithoutVariables(programs, snapshots); !maps.Equal(got, c.want) {
			t.Errorf("%s: the ranks are %v, want %v", name, got, c.want)
		}
	}
}

func TestSlurmNumbersTheTasksThatCannotBeRead(t *testing.T) {
	program := func(pid int, name string, environ ...string) inspect.Program {
		return inspect.Program{Process: proc.Process{PID: pid, Name: name}, Environ: environ}
	}
	tasks := map[int]int{10: 4, 11: 5, 12: 6}
	programs := []inspect.Program{
		program(10, "python", "SLURM_PROCID=4"), program(11, "python"), program(12, "starter-suid"),
		program(13, "python"),
	}
	if got := tasksWithUnreadVariables(programs, tasks); !maps.Equal(got, map[int]int{11: 5}) {
		t.Errorf("the ranks are %v", got)
	}
	if got := tasksWithUnreadVariables(append(programs, program(14, "python", "RANK=0")), tasks); len(got) > 0 {
		t.Errorf("tasks that have launched ranks are the ranks %v", got)
	}
}
