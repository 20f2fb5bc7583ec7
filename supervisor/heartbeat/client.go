package heartbeat

import (
	"context"
	"net"
	"os"
	"time"

	"stepwatch/launcher"
)

// Client is what is known of a process that has connected to the socket.
type Client struct {
	PID int
	// InnerPID is the process's pid inside its container, or 0 unless that container has pids of its own.
	InnerPID int
	// Args is the command line. It is empty if the process had ended before it could be read.
	Args []string
	// Rank is launcher.NoRank if neither the client nor its environment names a rank.
	Rank int
	// RankDeclared means that the client has sent its rank. A rank that was sent overrides the rank in the environment.
	RankDeclared bool
	// RankInherited means that the client has only inherited its rank from another client, as a data loader's worker
	// does.
	RankInherited bool
	// Ancestors holds the pids of the process's parent, of its grandparent, and so on.
	Ancestors []int
	// ConnectedAt is the time at which the client's "hello" line was read.
	ConnectedAt time.Time
	Phase       Phase
	// Stepped means that the client has counted a beat or a step of an optimizer.
	Stepped bool
	// SteppingThread is the kernel's id of the thread that has counted the first step, or 0 if that is unknown.
	SteppingThread int
	// Saving means that the client is writing a checkpoint.
	Saving bool
	// Writing is the file or folder that the client has begun to write as a checkpoint, and has not finished.
	Writing string
	// LastWritten is the last file or folder that the client has finished.
	LastWritten string
	// FailedWrite is the path of the client's last save, if that save has raised an exception.
	FailedWrite string
	// StepsAtLastSave counts the optimizer steps from the client's start to its last checkpoint.
	StepsAtLastSave int64
	// RescueOffer is nil unless the client has offered a rescue, or has said why it cannot.
	RescueOffer *RescueOffer
	// Rescue is the client's report on its latest rescue.
	Rescue RescueState
	Hold   Hold

	// PromisedExitReport means that the client has promised to report its exit. If such a client closes without that
	// report, its process has died suddenly.
	PromisedExitReport bool
	// ExitReport is the line with which the client has reported its exit: "bye", "error", or "" if there was no report.
	ExitReport string
	// Error is the uncaught exception that an "error" line has named.
	Error string
	// ErrorLocation is where that exception was raised, as in "load (data.py:12)", or is empty.
	ErrorLocation string
	// EndedAt is the time at which the client reported its exit. Without a report, it is the time when the client
	// closed.
	EndedAt time.Time
	// Closed means that the client's connection has closed and, if the client has a shared page, that its process has
	// exited.
	Closed bool
}

// clientState is all that the Server holds for one connection, and for the shared page that may outlive the
// connection. Server.mu guards every field but conn. The pid in info never changes, and may be read without the lock.
type clientState struct {
	info Client
	conn *net.UnixConn
	// serial numbers the clients in the order in which they were accepted.
	serial int
	// environRank is what the process's environment says about its rank.
	environRank launcher.RankInfo
	// saidHello means that a valid "hello" line has arrived. Until then the client counts for nothing.
	saidHello bool
	// oneShot means that the connection speaks for a process or a script that outlives the connection.
	oneShot bool

	counters counterValues
	// polledCounters holds the counters as they were when they were last checked for progress.
	polledCounters counterValues
	// sentStepLine means that a "step" line has arrived on this connection.
	sentStepLine bool

	// page is the client's shared page, or nil.
	page *os.File
	// statusLines holds the lines that were last read from the page.
	statusLines []string
	// statusHeader holds the length and the checksum of statusLines, so that an unchanged text is not read again.
	statusHeader [textHeaderSize]byte
	// cancelExitWait ends the wait for the process's exit. It is nil until the connection has closed.
	cancelExitWait context.CancelFunc
	// pageReplaced means that cancelExitWait was called because the process has handed over a newer page.
	pageReplaced bool

	// answersOnSocket means that the client takes questions as lines on its connection.
	answersOnSocket bool
	// answersOnPage means that the client takes questions on its shared page.
	answersOnPage bool
	// questionNumber is the number of the last question that the client was asked.
	questionNumber int
	// awaitingAnswer means that the answer to the last question is not complete.
	awaitingAnswer bool
	// answer holds as much of the answer to the last question as has arrived.
	answer []byte

	// returns follows the client's semaphore, which shows whether its main thread runs Python code.
	returns returnTracker
	// zombieSince holds, by pid, when each child that the client has not waited for was first seen to have failed.
	zombieSince map[int]time.Time
}
