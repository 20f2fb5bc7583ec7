package node

import (
	"slices"
	"sync"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/supervisor/heartbeat"
)

// census remembers which processes have been ranks, so that their absence means something.
type census struct {
	fallback int // the rank of a command that has none

	mu        sync.Mutex
	pids      map[int]int  // the last pid of each rank
	launchers map[int]bool // the parents of ranks
	// places outlasts an environment that a stuck process holds on to, or that setproctitle overwrites.
	places map[identity]launcher.RankInfo
	// world and local are the sizes of the job when it last had ranks.
	world, local int
	// newest is the place of a rank of the launcher's latest generation.
	newest launcher.RankInfo
}

type identity struct {
	pid   int
	start uint64
}

// count finds the ranks among the processes, and returns them by pid with the sizes of the job.
func (c *census) count(all []proc.Process, environments [][]string, clients []heartbeat.Client, insights map[int]diagnose.PythonState) (ranks map[int]int, world, local int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pids == nil {
		c.pids, c.launchers = map[int]int{}, map[int]bool{}
	}
	connected := map[int]heartbeat.Client{}
	for _, client := range clients {
		if !client.Closed {
			connected[client.PID] = client
		} else if client.Rank != launcher.NoRank && len(client.Ancestors) > 0 {
			c.launchers[client.Ancestors[0]] = true
			if _, held := c.pids[client.Rank]; !held {
				c.pids[client.Rank] = client.PID
			}
		}
	}
	candidates, places := make([]candidate, len(all)), map[identity]launcher.RankInfo{}
	for i, p := range all {
		client, isClient := connected[p.PID]
		place, id := launcher.RankInfoOf(environments[i]), identity{p.PID, p.Start}
		if earlier, known := c.places[id]; known && place.Rank == launcher.NoRank && !p.Dead() {
			place = earlier
		}
		places[id] = place
		candidates[i] = candidate{Process: p, RankInfo: place, declared: launcher.NoRank, client: isClient}
		if meeting := insights[p.PID].Rendezvous; meeting != nil && meeting.Rank >= 0 {
			candidates[i].declared = meeting.Rank
		} else if client.Declared {
			candidates[i].declared = client.Rank
		}
	}

	c.places, ranks = places, c.findRanks(candidates)
	for _, p := range candidates {
		if _, isRank := ranks[p.PID]; isRank {
			world, local = max(world, p.World), max(local, p.Local)
			if p.Generation >= c.newest.Generation && p.Rank != launcher.NoRank {
				c.newest = p.RankInfo
			}
			if parent := slices.IndexFunc(candidates, func(q candidate) bool { return q.PID == p.Parent }); parent >= 0 && !candidates[parent].wraps() {
				c.launchers[p.Parent] = true
			}
		}
	}
	if len(ranks) > 0 {
		c.world, c.local = world, local
	}
	return ranks, c.world, c.local
}

func (c *census) orFallback(rank int) int {
	if rank == launcher.NoRank {
		return c.fallback
	}
	return rank
}

func (c *census) sizes() (world, local int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.world, c.local
}

func (c *census) generation() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.newest.Generation
}

// replaceable reports whether the launcher would start its ranks again by itself.
func (c *census) replaceable() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.newest.RestartsLeft > 0
}

// gone lists the ranks that have ended: first those that were clients, in the order in which they did.
func (c *census) gone(clients []heartbeat.Client, all []proc.Process) (gone []diagnose.RankExit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ranked := slices.ContainsFunc(clients, func(client heartbeat.Client) bool { return client.Rank != launcher.NoRank })
	latest := map[int]heartbeat.Client{}
	for _, client := range clients { // the departed come first, so a replacement has the last word
		launches := slices.ContainsFunc(clients, func(other heartbeat.Client) bool {
			return !client.Declared && !other.Child && slices.Contains(other.Ancestors, client.PID)
		})
		if client.Farewell && !client.Child && !launches && (client.Rank != launcher.NoRank || !ranked) {
			latest[c.orFallback(client.Rank)] = client
		}
	}
	for number, client := range latest {
		if client.Closed {
			gone = append(gone, diagnose.RankExit{Rank: number, PID: client.PID, Error: client.Error, Sudden: client.Ending == "", Time: client.Ended})
		}
	}
	slices.SortFunc(gone, func(a, b diagnose.RankExit) int { return latest[a.Rank].Ended.Compare(latest[b.Rank].Ended) })

	byPID := map[int]proc.Process{}
	for _, p := range all {
		byPID[p.PID] = p
	}
	first := len(gone)
	for number, pid := range c.pids {
		if p, there := byPID[pid]; latest[number].PID == 0 && (!there || p.Dead()) {
			gone = append(gone, diagnose.RankExit{Rank: number, PID: pid, Time: time.Now()})
		}
	}
	slices.SortFunc(gone[first:], func(a, b diagnose.RankExit) int { return a.Rank - b.Rank })
	for i, d := range gone {
		if p := byPID[d.PID]; p.Dead() { // its launcher has not even collected it
			gone[i].Status = diagnose.DescribeExit(p.Status.ExitStatus(), max(p.Status.Signal(), syscall.Signal(0)))
		}
	}
	return gone
}
