// Package cluster makes the nodes of a job look like one node to the supervisor.
//
// One stepwatch is the Leader. Every other stepwatch is an Agent, which dials the leader and then answers its calls.
// The leader reaches each node, its own too, through a node.Service. It gives what it learns to a membership.Roster,
// which makes the decisions, and carries out that roster's effects. Begin with topology.go, which shows the four ways
// in which stepwatches are arranged, and go on to leader.go and attempt.go.
//
// Every stepwatch starts its first command at once, so no job waits for the stepwatches to find each other.
package cluster

import (
	"os"

	"stepwatch/launcher"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

// Config says what to run, and together with which other stepwatches.
type Config struct {
	Node node.Config
	Role Role
	// Version is stepwatch's version, which must be the same on all nodes.
	Version string
	// Job names the job in the user's state folder.
	Job string
	// RefuseUnhealthyNode means that the command is not started on a node that is unhealthy.
	RefuseUnhealthyNode bool
	// WarmRestart means that each node prepares a standby, from which later attempts start.
	WarmRestart bool
	// Flags are the leader's flags that inner agents inherit.
	Flags map[string][]string
}

// hello returns what this stepwatch says about itself, without the Instance.
func (c Config) hello() transport.Hello {
	hello := transport.Hello{
		Version:   c.Version,
		Node:      c.Node.Name,
		Index:     c.Role.Index,
		Size:      c.Role.Size,
		SlurmStep: launcher.StepName(os.Environ()),
		GPUs:      os.Getenv("CUDA_VISIBLE_DEVICES"),
	}
	if c.Role.Outer != nil {
		hello.Attempt = c.Role.Outer.Attempt
	}
	return hello
}

func identityOf(hello transport.Hello) membership.Identity {
	return membership.Identity{
		Version:   hello.Version,
		Instance:  hello.Instance,
		Node:      hello.Node,
		Index:     hello.Index,
		Size:      hello.Size,
		SlurmStep: hello.SlurmStep,
		Attempt:   hello.Attempt,
		GPUs:      hello.GPUs,
	}
}
