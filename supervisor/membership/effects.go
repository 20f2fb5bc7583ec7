package membership

// Effect is something that package cluster must do.
type Effect interface{ isEffect() }

// Admit welcomes the agent that has asked to join. An agent that dials again gets the same Member.
type Admit struct{ Member *Member }

// Refuse turns away the agent that has asked to join.
type Refuse struct {
	Reason string
	// AttemptOver tells the agent that its attempt has ended without it, so the agent must end its command.
	AttemptOver bool
}

// Drop closes the connection of an agent that is no longer a member, and discards the calls that wait for the agent.
type Drop struct{ Member ID }

// SetPresence says that a member's presence has changed. Calls wait only for members that are present.
type SetPresence struct {
	Member   ID
	Presence Presence
}

// CheckExit asks for evidence that a disconnected agent has exited. The answer is ExitChecked.
type CheckExit struct{ Member ID }

// Dismiss lets an inner agent exit, because its processes are gone.
type Dismiss struct {
	Member ID
	// ProbeFirst means that the agent's command has failed, so the node must be probed while its agent is there.
	ProbeFirst bool
}

// Exclude says that later attempts run without these nodes.
type Exclude struct{ Nodes []string }

// Warn tells the user something.
type Warn struct{ Message string }

func (Admit) isEffect()       {}
func (Refuse) isEffect()      {}
func (Drop) isEffect()        {}
func (SetPresence) isEffect() {}
func (CheckExit) isEffect()   {}
func (Dismiss) isEffect()     {}
func (Exclude) isEffect()     {}
func (Warn) isEffect()        {}
