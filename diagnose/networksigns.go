package diagnose

import (
	"slices"

	"stepwatch/probes/stacks"
)

// This file has the signs of work that a process shows on the network.

// minTrafficRate, in bytes a second, lies above what heartbeats and telemetry cause.
const minTrafficRate = 64 << 10

// These are the texts of the signs.
const (
	exchangesDataWith = "exchanges data with "
	makesRequests     = "makes requests that succeed"
)

// connectionFact is a count of a connection's bytes that a tracker has seen.
type connectionFact struct {
	socket string
	bytes  uint64
}

// trafficSign finds a transfer by any thread of the process. Traffic within the job counts only for a rank that waits
// in a collective, since the daemons of a job also talk to each other while the job hangs.
func (c processChange) trafficSign() string {
	var moved uint64
	var peer string
	for _, connection := range c.now.Usage.Connections {
		before := c.tracker.connectionBytes[connection.Socket]
		c.tracker.connectionBytes[connection.Socket] = connection.Bytes
		if connection.Bytes > before && (connection.PeerPID == 0 || c.awaited.isWaitingRank(c.now.PID)) {
			moved += connection.Bytes - before
			peer = connection.Peer
		}
	}
	if c.bytesPerSecond(0, moved) >= minTrafficRate {
		return exchangesDataWith + peer
	}
	return ""
}

// requestsSign finds HTTP requests that have succeeded. Requests that are refused, or that time out, are no work.
func (c threadChange) requestsSign() string {
	// A library's own thread that sleeps between its requests sends telemetry. A worker of a pool may be idle by now.
	waitsForReply := c.now.Call != nil && len(c.now.Call.Connections) > 0
	isInPool := slices.ContainsFunc(c.now.Frames, func(frame stacks.Frame) bool {
		return c.class.rules.patterns.poolFile.Matches(frame.File)
	})
	servesJob := c.certainty == surelyAwaited || waitsForReply || isInPool || c.class.rules.runsUserPython(c.now)
	if servesJob && c.process.hasNewSuccess(c.now.ID) {
		return makesRequests
	}
	return ""
}

// requestsOfEndedThreadsSign is requestsSign for a job that starts a thread for each request.
func (c processChange) requestsOfEndedThreadsSign() sign {
	mayBeAwaited := c.awaited.wholeProcesses[c.now.PID] || c.now.MainThread().Joins != 0
	for threadID := range c.pythonNow.Requests {
		isAlive := slices.ContainsFunc(c.now.Threads, func(thread stacks.Thread) bool { return thread.ID == threadID })
		if !isAlive && c.hasNewSuccess(threadID) && mayBeAwaited {
			return sign{text: makesRequests, strength: signAwaited}
		}
	}
	return sign{}
}

func (c processChange) hasNewSuccess(threadID int) bool {
	return c.pythonNow.Requests[threadID].Succeeded > c.pythonBefore.Requests[threadID].Succeeded
}

func (c processChange) hasNewFailure(threadID int) bool {
	return c.pythonNow.Requests[threadID].Failed > c.pythonBefore.Requests[threadID].Failed
}

// connectionSign finds data that moves, however slowly, on a connection for which the thread waits.
func (c threadChange) connectionSign() string {
	// A rank that waits for others may poll the store all the while.
	if c.now.Call == nil || c.isMain && c.process.awaited.isWaitingRank(c.process.now.PID) || isInRayCore(c.now) {
		return ""
	}
	tracker := c.process.tracker
	var peer string
	for _, connection := range c.now.Call.Connections {
		hasMoved := tracker.remember(connectionFact{socket: connection.Socket, bytes: connection.Bytes})
		counts := c.certainty == surelyAwaited || connection.PeerPID == 0
		if hasMoved && counts && !connection.Connecting {
			peer = connection.Peer
		}
	}
	// A retry moves data too. So after a failed request, data must move at two looks in a row with no further failure.
	requests := c.process.pythonNow.Requests[c.now.ID]
	keepsMoving := tracker.trueTwiceInARow(movesData, c.now.ID, peer != "" && !c.process.hasNewFailure(c.now.ID))
	if peer == "" || requests.LastFailure != "" && !keepsMoving {
		return ""
	}
	return exchangesDataWith + peer
}

// pausedExchangeSign finds a thread that sleeps between small exchanges on a connection that it keeps open, as to a
// database. The kernel does not say which thread uses a connection, so the sign counts only if no other thread of the
// program has run.
func (c threadChange) pausedExchangeSign() string {
	sleeps := c.now.Call != nil && c.now.Call.Name == "sleep" && c.wasScheduled()
	if !sleeps || c.certainty != surelyAwaited || c.process.pythonNow.Requests[c.now.ID].LastFailure != "" {
		return ""
	}
	for _, other := range c.process.threads {
		if other.now.ID != c.now.ID && other.runsProgram() && other.wasScheduled() {
			return ""
		}
	}
	for _, now := range c.process.now.Usage.Connections {
		hasMoved := slices.ContainsFunc(c.process.before.Usage.Connections, func(before stacks.Connection) bool {
			return before.Socket == now.Socket && before.Bytes < now.Bytes
		})
		if hasMoved && now.PeerPID == 0 && !now.Watched {
			return exchangesDataWith + now.Peer
		}
	}
	return ""
}
