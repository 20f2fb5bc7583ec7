package membership

import "time"

// Event is a fact that package cluster has gathered. An event about a connection concerns the agent's latest
// connection. An event about a dropped agent or an earlier attempt changes nothing.
type Event interface{ isEvent() }

// Ticked is the passing of time. It must come at least every machine.MaxGap while there can be agents.
type Ticked struct{}

// AttemptBegan says that the leader is about to start its command.
type AttemptBegan struct{ Attempt int }

// JoinRequested says that an agent which knows the job's secret has introduced itself. The effects include either
// Admit or Refuse.
type JoinRequested struct{ Agent Identity }

// Connected says that an admitted agent has been sent its welcome, on a new connection.
type Connected struct {
	Member ID
	// WelcomedAt is the time just before the welcome was sent.
	WelcomedAt time.Time
}

// Answered says that an agent has answered a call for its status.
type Answered struct {
	Member ID
	// CalledAt is the time just before the call was sent.
	CalledAt time.Time
}

// Disconnected says that an agent's connection has ended.
type Disconnected struct {
	Member ID
	// ClosedByLeader means that the leader has given the connection up, which says nothing about the node.
	ClosedByLeader bool
	// ClosedOrReset means that a FIN or a reset has come. A node that has died sends neither.
	ClosedOrReset bool
	// ClosedByItsKernel means that a FIN has come, on a connection with no proxy in it.
	ClosedByItsKernel bool
}

// ExitChecked answers CheckExit.
type ExitChecked struct {
	Member ID
	// ProcessGone means that the agent ran on the leader's host, and that the agent's process has exited.
	ProcessGone bool
	// ReportedKilled means that the launcher has printed that the agent's task was killed.
	ReportedKilled bool
}

// Reported brings the state of a member's command.
type Reported struct {
	Member  ID
	Attempt int
	Report  Report
}

// KillBegan says that the leader has begun to end the attempt.
type KillBegan struct{ Attempt int }

// LauncherKilled says that the leader is ending the launcher of the inner agents, which has not exited by itself.
type LauncherKilled struct{ Attempt int }

// AttemptEnded says that the leader has stopped waiting for the attempt's processes.
type AttemptEnded struct{ Attempt int }

// SparesRequested asks whether the next attempt can do without some nodes. If it can, the effect is Exclude.
type SparesRequested struct {
	BadNodes []string
	// EnoughNodes means that the launcher can run without BadNodes and the nodes that are excluded already.
	EnoughNodes bool
}

// Closed says that the leader is exiting.
type Closed struct{}

func (Ticked) isEvent()          {}
func (AttemptBegan) isEvent()    {}
func (JoinRequested) isEvent()   {}
func (Connected) isEvent()       {}
func (Answered) isEvent()        {}
func (Disconnected) isEvent()    {}
func (ExitChecked) isEvent()     {}
func (Reported) isEvent()        {}
func (KillBegan) isEvent()       {}
func (LauncherKilled) isEvent()  {}
func (AttemptEnded) isEvent()    {}
func (SparesRequested) isEvent() {}
func (Closed) isEvent()          {}
