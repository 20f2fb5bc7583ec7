package proc

import (
	"os"
	"slices"

	"stepwatch/internal/procfs"
)

// processTable maps each pid to the children of that process.
type processTable map[int][]Process

// readProcessTable reads all processes of the machine.
func readProcessTable() processTable {
	table := processTable{}
	for _, pid := range procfs.PIDs() {
		if p, err := Find(pid); err == nil {
			table[p.Parent] = append(table[p.Parent], p)
		}
	}
	return table
}

// withDescendants returns roots and all their descendants, parents first.
func (t processTable) withDescendants(roots []Process) []Process {
	var all []Process
	visited := map[int]bool{}
	for queue := slices.Clone(roots); len(queue) > 0; queue = queue[1:] {
		p := queue[0]
		if visited[p.PID] {
			continue
		}
		visited[p.PID] = true
		all = append(all, p)
		for _, child := range t[p.PID] {
			// The table is not read atomically. A child that is older than its parent belongs to an earlier owner of
			// the parent's pid.
			if child.Start >= p.Start {
				queue = append(queue, child)
			}
		}
	}
	return all
}

// WithDescendants returns the given processes and all their descendants, parents first.
func WithDescendants(roots ...Process) []Process { return readProcessTable().withDescendants(roots) }

// descendantsOf lists all processes below a process, parents first.
func descendantsOf(pid int) []Process {
	table := readProcessTable()
	return table.withDescendants(table[pid])
}

// OfCurrentUser lists all processes that belong to our user.
func OfCurrentUser() []Process {
	var owned []Process
	for _, siblings := range readProcessTable() {
		for _, p := range siblings {
			owner, err := procfs.Process(p.PID).Owner()
			if err == nil && owner == os.Getuid() {
				owned = append(owned, p)
			}
		}
	}
	return owned
}

// filter returns a new list of the processes for which keep is true.
func filter(processes []Process, keep func(Process) bool) []Process {
	var kept []Process
	for _, p := range processes {
		if keep(p) {
			kept = append(kept, p)
		}
	}
	return kept
}

func childrenOf(pid int, processes []Process) []Process {
	return filter(processes, func(p Process) bool { return p.Parent == pid })
}

func containsPID(processes []Process, pid int) bool {
	return slices.ContainsFunc(processes, func(p Process) bool { return p.PID == pid })
}
