package node

// This file has the census list the ranks that have ended.

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/supervisor/heartbeat"
)

// rankExits lists the ranks that have ended. The clients come first, in the order in which they ended. The other ranks
// follow by number, with now as their time. all has the processes that still exist.
func (c *census) rankExits(clients []heartbeat.Client, all []proc.Process, now time.Time) []diagnose.RankExit {
	c.mu.Lock()
	defer c.mu.Unlock()
	var exits []diagnose.RankExit
	clientOfRank := c.clientsThatReportTheirEnd(clients)
	for rank, client := range clientOfRank {
		if client.Closed {
			exits = append(exits, diagnose.RankExit{
				Rank:          rank,
				PID:           client.PID,
				InnerPID:      client.InnerPID,
				Error:         client.Error,
				ErrorLocation: client.ErrorLocation,
				Sudden:        client.ExitReport == "",
				Time:          client.EndedAt,
				IsRayWorker:   c.isRayWorker(client),
			})
		}
	}
	slices.SortFunc(exits, func(a, b diagnose.RankExit) int { return cmp.Or(a.Time.Compare(b.Time), a.Rank-b.Rank) })

	byPID := map[int]proc.Process{}
	for _, p := range all {
		byPID[p.PID] = p
	}
	for _, rank := range slices.Sorted(maps.Keys(c.pidOfRank)) {
		pid := c.pidOfRank[rank]
		p, exists := byPID[pid]
		if clientOfRank[rank].PID == 0 && (!exists || p.Dead()) {
			exits = append(exits, diagnose.RankExit{Rank: rank, PID: pid, Time: now})
		}
	}
	for i, exit := range exits {
		// A zombie, which its launcher has not even reaped, still shows its status.
		if p := byPID[exit.PID]; p.Dead() {
			exits[i].Status = diagnose.DescribeExit(p.Status.ExitStatus(), max(p.Status.Signal(), 0))
		}
	}
	return exits
}

// clientsThatReportTheirEnd returns, by rank, the latest client that is a rank and has promised to say how it ends.
func (c *census) clientsThatReportTheirEnd(clients []heartbeat.Client) map[int]heartbeat.Client {
	clients = slices.DeleteFunc(slices.Clone(clients), c.isRayWorkerWithoutRank)
	if slices.ContainsFunc(clients, c.isRayWorker) { // The ranks are Ray's workers, so the driver is not a rank.
		clients = slices.DeleteFunc(clients, func(client heartbeat.Client) bool { return !client.RankDeclared })
	}
	jobHasRanks := slices.ContainsFunc(clients, hasRank)
	latest := map[int]heartbeat.Client{}
	// Closed clients come first in the list, so a replacement overwrites the client that it replaces.
	for _, client := range clients {
		if client.PromisedExitReport && standsForRank(client, jobHasRanks) && !isLauncherOfClients(client, clients) {
			latest[c.rankOrFallback(client)] = client
		}
	}
	return latest
}

func hasRank(client heartbeat.Client) bool { return client.Rank != launcher.NoRank }

// standsForRank reports whether a client is a rank. In a job without ranks, a client stands for the fallback rank.
func standsForRank(client heartbeat.Client, jobHasRanks bool) bool {
	return !client.RankInherited && (hasRank(client) || !jobHasRanks)
}

// isLauncherOfClients reports whether a client has declared no rank, and has started other clients that are not merely
// its workers.
func isLauncherOfClients(client heartbeat.Client, clients []heartbeat.Client) bool {
	return !client.RankDeclared && slices.ContainsFunc(clients, func(other heartbeat.Client) bool {
		// A shell runs its last command with exec. That command gets the shell's pid, and so looks like the parent of
		// the commands before it.
		ranBefore := other.Closed && other.EndedAt.Before(client.ConnectedAt)
		return !other.RankInherited && !ranBefore && slices.Contains(other.Ancestors, client.PID)
	})
}
