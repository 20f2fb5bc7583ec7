package node

import (
	"context"
	"maps"
	"os"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/probes/inspect"
	"stepwatch/supervisor/heartbeat"
)

// jobProcesses finds the processes of an attempt, and the ranks among them.
type jobProcesses struct {
	// tree has the command and its descendants.
	tree *proc.Tree
	// beats knows the processes that have connected, of which some may be outside the tree.
	beats     *heartbeats
	inspector inspect.Inspector
	census    *census
}

// list returns the processes that this stepwatch watches. The command's own process comes first, and parents come
// before their children.
func (j *jobProcesses) list() []proc.Process { return j.listWith(j.beats.clients()) }

// listWith is list for a caller that has already fetched the clients.
func (j *jobProcesses) listWith(clients []heartbeat.Client) []proc.Process {
	all := slices.DeleteFunc(withoutAgentsDescendants(j.tree.Processes()), isUnusedFork)
	if command := indexOfPID(all, j.tree.PID()); command > 0 {
		all[0], all[command] = all[command], all[0] // Both are roots, so parents still come first.
	}
	if outside := clientsOutside(all, clients); len(outside) > 0 {
		all = append(all, proc.WithDescendants(outside...)...)
	}
	return all
}

// isUnusedFork recognises a fork of the standby that waits to become one of its parent's children.
func isUnusedFork(p proc.Process) bool { return p.Name == proc.StandbyName }

// withoutAgentsDescendants drops the processes that an inner agent watches, but keeps the agent. Parents must come
// before their children.
func withoutAgentsDescendants(all []proc.Process) []proc.Process {
	agentOrBelow := map[int]bool{}
	return slices.DeleteFunc(all, func(p proc.Process) bool {
		agentOrBelow[p.PID] = isAgent(p) || agentOrBelow[p.Parent]
		return agentOrBelow[p.Parent]
	})
}

// clientsOutside finds the connected processes that do not descend from this stepwatch, such as the tasks that srun has
// started on this node.
func clientsOutside(tree []proc.Process, clients []heartbeat.Client) []proc.Process {
	var outside []proc.Process
	for _, client := range clients {
		if client.Closed || client.RankInherited || indexOfPID(tree, client.PID) >= 0 {
			continue
		}
		if client.PID == os.Getpid() || slices.Contains(client.Ancestors, os.Getpid()) {
			continue
		}
		if p, err := proc.Find(client.PID); err == nil {
			outside = append(outside, p)
		}
	}
	return outside
}

func indexOfPID(all []proc.Process, pid int) int {
	return slices.IndexFunc(all, func(p proc.Process) bool { return p.PID == pid })
}

// findRanks lists the processes, and returns the numbers of the ranks among them by pid.
func (j *jobProcesses) findRanks() (all []proc.Process, ranks map[int]int) {
	clients := j.beats.clients()
	all = j.listWith(clients)
	return all, j.census.update(all, j.inspector.Environments(context.Background(), all), clients, nil)
}

// rankPIDs returns the pids of the ranks.
func (j *jobProcesses) rankPIDs() []int {
	_, ranks := j.findRanks()
	return slices.Collect(maps.Keys(ranks))
}

// rankExits lists the ranks of an attempt whose processes have all ended.
func (j *jobProcesses) rankExits() []diagnose.RankExit {
	return j.census.rankExits(j.beats.clients(), nil, time.Now())
}

func pidsOfExits(exits []diagnose.RankExit) []int {
	var pids []int
	for _, exit := range exits {
		pids = append(pids, exit.PID)
	}
	return pids
}
