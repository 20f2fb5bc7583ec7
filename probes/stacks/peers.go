package stacks

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/procfs"
	"stepwatch/probes/sockets"
)

// This file finds the other ends of the pipes and sockets for which threads wait. That takes all processes at once, so
// a Reader only lists the names, and FindPeers pairs them.

const (
	// maxConnectionsPerCall and maxConnectionsPerProcess bound what a snapshot keeps. A rank of a large job has
	// thousands of connections.
	maxConnectionsPerCall    = 8
	maxConnectionsPerProcess = 32
	// recentTraffic is longer than the time between two looks.
	recentTraffic = 15 * time.Second
)

// Descriptors holds what FindPeers needs of one process. All names are those that /proc shows, such as "pipe:[81]".
type Descriptors struct {
	// Held lists the process's pipes and sockets.
	Held []string
	// BlockedOn lists the files for which each thread waits, by thread id.
	BlockedOn map[int][]string
	// Sockets has the connected sockets among Held.
	Sockets map[string]sockets.Socket
}

// Connection is a TCP connection.
type Connection struct {
	// Socket is the name that /proc gives this end, such as "socket:[81]".
	Socket string `json:"socket"`
	// Peer is the address and the port of the other end.
	Peer string `json:"peer"`
	// PeerPID is the process at the other end, if that process is among the snapshots.
	PeerPID int `json:"peer_pid,omitempty"`
	// Connecting means that the peer has yet to accept the connection.
	Connecting bool `json:"connecting,omitempty"`
	// Watched means that some thread of the process is waiting for the connection. It is set only in a Usage.
	Watched bool `json:"watched,omitempty"`
	// Bytes counts the data that has got through, in both directions.
	Bytes uint64 `json:"bytes,omitempty"`
	// Silence is the time since data last arrived, or since the connection was made if none has.
	Silence time.Duration `json:"silence,omitempty"`
}

func isPipe(name string) bool   { return strings.HasPrefix(name, "pipe:[") }
func isSocket(name string) bool { return strings.HasPrefix(name, "socket:[") }

func socketName(inode uint64) string { return fmt.Sprintf("socket:[%d]", inode) }

// connectedSockets returns the connected sockets among some names. listSockets is called only if a name is that of a
// socket.
func connectedSockets(names []string, listSockets func() sockets.Table) map[string]sockets.Socket {
	connected := map[string]sockets.Socket{}
	for _, name := range names {
		var inode uint64
		if _, err := fmt.Sscanf(name, "socket:[%d]", &inode); err != nil {
			continue
		}
		if socket, found := listSockets()[inode]; found {
			connected[name] = socket
		}
	}
	return connected
}

// FindPeers completes the snapshots of a job's processes with the peers and the connections of their calls, and with
// Usage.Connections. Parents must come before their children. It drops the Descriptors.
func FindPeers(snapshots []Process) {
	finder := peerFinder{holders: map[string][]int{}, ownFiles: map[string]bool{}}
	for _, fd := range procfs.Self.FDs() {
		finder.ownFiles[procfs.Self.FDTarget(fd)] = true
	}
	for _, p := range snapshots {
		for _, name := range p.Descriptors.Held {
			finder.holders[name] = append(finder.holders[name], p.PID)
		}
	}
	for i := range snapshots {
		p := &snapshots[i]
		for j, thread := range p.Threads {
			if thread.Call != nil {
				isMainOrPython := j == 0 || slices.ContainsFunc(thread.Frames, Frame.IsPython)
				finder.completeCall(thread.Call, p.Descriptors, thread.ID, isMainOrPython)
			}
		}
		p.Usage.Connections = finder.activeConnections(p.Descriptors)
		p.Descriptors = Descriptors{}
	}
}

// peerFinder knows who holds each pipe and socket.
type peerFinder struct {
	// holders has the pids of the job's processes.
	holders map[string][]int
	// ownFiles has what stepwatch itself holds. A client's answers to stepwatch's questions must not count as work.
	ownFiles map[string]bool
}

// completeCall sets the peers of a thread's call. The threads of native libraries get no Connections, since each of
// them may watch all the connections of a large job.
func (f peerFinder) completeCall(call *Call, descriptors Descriptors, threadID int, withConnections bool) {
	for _, name := range descriptors.BlockedOn[threadID] {
		socket := descriptors.Sockets[name]
		peers := f.holders[socketName(socket.PeerInode)]
		if isPipe(name) {
			peers = f.holders[name]
		} else if socket.Peer.IsValid() {
			peers = peers[:min(len(peers), 1)] // The later holders have only inherited the connection at a fork.
		}
		call.PeerPIDs = append(call.PeerPIDs, peers...)
		isKnown := len(peers) > 0 || socket.Peer.IsValid() || f.ownFiles[socketName(socket.PeerInode)]
		call.HasUnknownPeer = call.HasUnknownPeer || !isKnown
		if withConnections && socket.Peer.IsValid() {
			call.Connections = append(call.Connections, f.connection(name, socket))
		}
	}
	slices.Sort(call.PeerPIDs)
	call.PeerPIDs = slices.Compact(call.PeerPIDs)
	slices.SortStableFunc(call.Connections, func(a, b Connection) int { return cmp.Compare(a.Silence, b.Silence) })
	call.Connections = call.Connections[:min(len(call.Connections), maxConnectionsPerCall)]
}

// activeConnections returns the connections that have lately carried data, those with the most bytes first.
func (f peerFinder) activeConnections(descriptors Descriptors) []Connection {
	isWatched := map[string]bool{}
	for _, names := range descriptors.BlockedOn {
		for _, name := range names {
			isWatched[name] = true
		}
	}
	var active []Connection
	for name, socket := range descriptors.Sockets {
		if socket.Peer.IsValid() && min(socket.SinceReceived, socket.SinceSent) < recentTraffic {
			connection := f.connection(name, socket)
			connection.Watched = isWatched[name]
			active = append(active, connection)
		}
	}
	slices.SortFunc(active, func(a, b Connection) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Socket, b.Socket))
	})
	return firstConnections(active)
}

// firstConnections cuts a list down to what a snapshot keeps. If any connection leads out of the job, one such is kept,
// since it may be the only sign of nodes that no stepwatch watches.
func firstConnections(all []Connection) []Connection {
	if len(all) <= maxConnectionsPerProcess {
		return all
	}
	outside := slices.IndexFunc(all, func(connection Connection) bool { return connection.PeerPID == 0 })
	if outside >= maxConnectionsPerProcess {
		all[maxConnectionsPerProcess-1] = all[outside]
	}
	return all[:maxConnectionsPerProcess]
}

func (f peerFinder) connection(name string, socket sockets.Socket) Connection {
	connection := Connection{
		Socket:     name,
		Peer:       socket.Peer.String(),
		Connecting: socket.Connecting,
		Bytes:      socket.Sent + socket.Received,
	}
	if !socket.Connecting { // The kernel starts that clock when the connection is made.
		connection.Silence = socket.SinceReceived.Truncate(time.Second)
	}
	if holders := f.holders[socketName(socket.PeerInode)]; len(holders) > 0 {
		connection.PeerPID = holders[0]
	}
	return connection
}
