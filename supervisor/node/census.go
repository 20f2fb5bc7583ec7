package node

import (
	"sync"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/supervisor/heartbeat"
)

// census remembers which processes have been ranks, so that a missing process can be reported as a rank that has
// ended. It reads nothing by itself, and is safe for concurrent use.
type census struct {
	// fallbackRank is the rank of a command that has none.
	fallbackRank int

	mu sync.Mutex // guards the fields below
	// pidOfRank has the last process that has held each rank.
	pidOfRank map[int]int
	// launcherPIDs has the parents of ranks.
	launcherPIDs map[int]bool
	// rayletPIDs has the processes that start Ray's workers.
	rayletPIDs map[int]bool
	// rankInfos keeps what each process's environment has said. The environment of a stuck process may be unreadable,
	// and setproctitle overwrites an environment.
	rankInfos map[processID]launcher.RankInfo
	// worldSize and localSize are the job's sizes when it last had ranks.
	worldSize, localSize int
	// newestRank describes a rank of the launcher's latest generation.
	newestRank launcher.RankInfo
}

// processID tells a process from a later one with the same pid.
type processID struct {
	pid       int
	startTime uint64
}

func newCensus(fallbackRank int) *census {
	return &census{
		fallbackRank: fallbackRank,
		pidOfRank:    map[int]int{},
		launcherPIDs: map[int]bool{},
		rayletPIDs:   map[int]bool{},
	}
}

// update finds the ranks among the processes, and returns their numbers by pid. all has the command's own process
// first, and parents before their children. environments runs parallel to all, and states is by pid.
func (c *census) update(
	all []proc.Process, environments [][]string, clients []heartbeat.Client, states map[int]diagnose.PythonState,
) map[int]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range all {
		if launcher.IsRaylet(p.Name) {
			c.rayletPIDs[p.PID] = true
		}
	}
	c.rememberClosedClients(clients)
	c.rememberRankInfos(all, environments)

	connected := map[int]heartbeat.Client{}
	for _, client := range clients {
		if !client.Closed {
			connected[client.PID] = client
		}
	}
	candidates := make([]candidate, len(all))
	for i, p := range all {
		client, isClient := connected[p.PID]
		candidates[i] = candidate{
			process:      p,
			info:         c.rankInfos[processID{p.PID, p.Start}],
			declaredRank: declaredRank(client, states[p.PID]),
			isClient:     isClient,
		}
	}
	tree := newCandidateTree(candidates)
	ranks := c.findRanks(tree)
	c.rememberJob(tree, ranks)
	return ranks
}

// declaredRank returns the rank that a process has given to init_process_group or to the socket, or launcher.NoRank.
func declaredRank(client heartbeat.Client, state diagnose.PythonState) int {
	switch {
	case state.Rendezvous != nil && state.Rendezvous.Rank >= 0:
		return state.Rendezvous.Rank
	case client.RankDeclared:
		return client.Rank
	}
	return launcher.NoRank
}

// rememberClosedClients notes the ranks that have ended, which no census may have seen alive.
func (c *census) rememberClosedClients(clients []heartbeat.Client) {
	for _, client := range clients {
		if !client.Closed || client.Rank == launcher.NoRank || len(client.Ancestors) == 0 {
			continue
		}
		if c.isRayWorkerWithoutRank(client) {
			continue
		}
		parent := client.Ancestors[0]
		c.launcherPIDs[parent] = true
		if _, held := c.pidOfRank[client.Rank]; !held {
			c.pidOfRank[client.Rank] = client.PID
		}
	}
}

func (c *census) isRayWorker(client heartbeat.Client) bool {
	return len(client.Ancestors) > 0 && c.rayletPIDs[client.Ancestors[0]]
}

// isRayWorkerWithoutRank recognises a worker that has joined no process group. Any rank in its environment is only that
// of the Slurm task that has started Ray.
func (c *census) isRayWorkerWithoutRank(client heartbeat.Client) bool {
	return c.isRayWorker(client) && !client.RankDeclared
}

func (c *census) rememberRankInfos(all []proc.Process, environments [][]string) {
	infos := map[processID]launcher.RankInfo{}
	for i, p := range all {
		id := processID{p.PID, p.Start}
		info := launcher.RankInfoOf(environments[i])
		earlier, known := c.rankInfos[id]
		if known && info.Rank == launcher.NoRank && !p.Dead() {
			info = earlier
		}
		if c.rayletPIDs[p.PID] || c.rayletPIDs[p.Parent] { // Ray's workers only inherit the variables of a Slurm task.
			info = launcher.RankInfoOf(nil)
		}
		infos[id] = info
	}
	c.rankInfos = infos
}

// rememberJob notes what the ranks show of the job: its sizes, its generation and its launchers.
func (c *census) rememberJob(tree candidateTree, ranks map[int]int) {
	if len(ranks) == 0 {
		return
	}
	c.worldSize = 0
	c.localSize = 0
	for _, rank := range tree.all {
		if _, isRank := ranks[rank.process.PID]; !isRank {
			continue
		}
		c.worldSize = max(c.worldSize, rank.info.World)
		c.localSize = max(c.localSize, rank.info.Local)
		if rank.info.Rank != launcher.NoRank && rank.info.Generation >= c.newestRank.Generation {
			c.newestRank = rank.info
		}
		parent, hasParent := tree.byPID[rank.process.Parent]
		if hasParent && !parent.isWrapper() {
			c.launcherPIDs[parent.process.PID] = true
		}
	}
}

// rankOrFallback returns the rank under which a client is reported.
func (c *census) rankOrFallback(client heartbeat.Client) int {
	if client.Rank == launcher.NoRank {
		return c.fallbackRank
	}
	return client.Rank
}

// sizes returns the number of ranks in the job and on this node. Each is 0 if it is unknown.
func (c *census) sizes() (world, local int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.worldSize, c.localSize
}

// ranksSeen counts the ranks that have been seen on this node, alive or not.
func (c *census) ranksSeen() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.pidOfRank)
}

// generation counts the times that the launcher has replaced its ranks.
func (c *census) generation() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.newestRank.Generation
}

// launcherReplacesRanks reports whether the launcher would start its ranks again by itself.
func (c *census) launcherReplacesRanks() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.newestRank.RestartsLeft > 0
}
