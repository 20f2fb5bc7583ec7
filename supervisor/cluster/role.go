package cluster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"stepwatch/launcher"
)

// AgentFlag marks an agent that stepwatch has inserted into a command line.
const AgentFlag = launcher.AgentFlag

var errUnreadableContact = errors.New(
	"cannot read " + launcher.ContactVariable + "; use the same version of stepwatch inside and outside the launcher")

// Role is where this process stands among the stepwatches of a job.
type Role struct {
	// Index is the process's number among the Size stepwatches that were started together.
	Index, Size int
	// Outer is the contact of the outer stepwatch. It is set only for an inner agent.
	Outer *Contact
	// Peers means that the stepwatches have no outer stepwatch, so the first of them leads.
	Peers bool
	// AllOnThisNode means that no peer runs on another node.
	AllOnThisNode bool
	// Address is the value of --leader, or empty.
	Address string
	// ContactKey tells the contact file of these peers from the files of the job's other peers.
	ContactKey string
	// CannotRestartReason says why the command cannot be started again from here, or is empty.
	CannotRestartReason string
}

// Leads reports whether this process is the leader.
func (r Role) Leads() bool {
	return r.Outer == nil && (!r.Peers || r.Index == 0)
}

func (r Role) hasPeersOnOtherNodes() bool {
	return r.Peers && !r.AllOnThisNode
}

// FindRole works out the role from the environment and the flags --nodes, --node-rank and --leader. For a flag that
// was not given, nodes is 0, nodeRank is -1 and address is empty.
func FindRole(nodes, nodeRank int, address string) (Role, error) {
	environ := os.Environ()
	task := launcher.TaskOf(environ)
	role := Role{Index: task.Index, Size: task.Count, Address: address}

	contact := os.Getenv(launcher.ContactVariable)
	if contact != "" && task.Launched && nodes == 0 {
		role.Outer = new(Contact)
		if json.Unmarshal([]byte(contact), role.Outer) != nil {
			return role, errUnreadableContact
		}
		return role, nil
	}

	secret := os.Getenv(SecretVariable)
	if secret != "" && len(secret) < minSecretLength {
		return role, fmt.Errorf("%s is too short: use at least %d random characters", SecretVariable, minSecretLength)
	}
	if nodeRank < 0 {
		nodeRank = defaultNodeRank(environ, task)
	}
	switch {
	case nodes > 1 && (nodeRank < 0 || nodeRank >= nodes):
		return role, fmt.Errorf("--nodes %d needs a --node-rank from 0 to %d", nodes, nodes-1)
	case nodes > 1 && address == "" && !task.InSlurmStep:
		return role, errors.New("--nodes needs --leader HOST:PORT, the address of the node with --node-rank 0")
	case nodes > 1:
		role.Peers = true
		role.Index = nodeRank
		role.Size = nodes
	case nodes == 0 && task.InSlurmStep && task.Count > 1:
		role.Peers = true
		role.AllOnThisNode = task.StepHasOneNode
	case nodes == 0 && task.UnderMPI && task.Count > 1:
		role.Size = 1
		role.CannotRestartReason = launcher.CannotRestartMPI("mpirun")
	default:
		role.Index = 0
		role.Size = 1
	}
	role.ContactKey = cmp.Or(address, launcher.SlurmStepKey(environ))
	return role, nil
}

// defaultNodeRank returns the number that Kubernetes or a launcher has given this process, or -1.
func defaultNodeRank(environ []string, task launcher.Task) int {
	if index, found := launcher.KubernetesIndex(environ); found {
		return index
	}
	if task.Launched {
		return task.Index
	}
	return -1
}
