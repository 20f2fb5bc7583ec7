// Package cluster makes many nodes look like one to the supervisor. Each has a Station, which is its
// node behind a handful of calls. The leader holds one Member for each, and merges what they tell.
//
// A run on one node is a leader whose only member is its own station. Otherwise the others are agents,
// which dial the leader and then serve its calls. They come in two shapes:
//
//   - Peers are started once, by a scheduler, and each starts its command again when the leader says so.
//   - Inner agents are started by the leader's own command, such as srun, and last for one attempt.
//
// Either starts its first command at once, so no job waits for us to find each other.
package cluster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
)

const (
	// ContactVariable tells inner agents how to reach the leader. Open MPI carries variables that begin so
	// to other nodes, and does it over its own connection and not on ssh's command line.
	ContactVariable = "OMPI_STEPWATCH_CONTACT"
	// SecretVariable has the secret of peers that share no home.
	SecretVariable = "STEPWATCH_SECRET"
	minSecret      = 16
)

// Contact is all that it takes to join a leader.
type Contact struct {
	Addresses []string `json:"addresses"` // one that begins with @ is a Unix socket
	Secret    string   `json:"secret"`
	// These are for inner agents: their attempt, and the leader's flags that concern a node.
	Attempt int                 `json:"attempt,omitempty"`
	Flags   map[string][]string `json:"flags,omitempty"`
}

// Role is where this process stands among the stepwatches of a job.
type Role struct {
	// Index is its number among the Size that were started together.
	Index, Size int
	// Outer is set for an inner agent.
	Outer *Contact
	// Peers means that they have no outer stepwatch, so the first leads. They meet at Address, if that is
	// given, and by the name Meeting in the user's state folder. Local means that all are on this node.
	Peers, Local     bool
	Address, Meeting string
	// CannotRestartReason says why the command cannot be started again from here.
	CannotRestartReason string
}

// Leads reports whether this process decides.
func (p Role) Leads() bool { return p.Outer == nil && (!p.Peers || p.Index == 0) }

func number(variable string) (int, bool) {
	n, err := strconv.ParseUint(os.Getenv(variable), 10, 20)
	return int(n), err == nil
}

// task reads the variables of the launcher that has started us, if one has.
func task() (index, size int, mpi, launched bool) {
	for _, l := range []struct {
		index, size string
		mpi         bool
	}{
		{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
		{"PMI_RANK", "PMI_SIZE", os.Getenv("MPI_LOCALNRANKS") != ""},
		{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false},
	} {
		index, hasIndex := number(l.index)
		if size, hasSize := number(l.size); hasIndex && hasSize && index < size {
			return index, size, l.mpi, true
		}
	}
	return 0, 1, false, false
}

const restartOutside = "MPI cannot start again inside its launcher; put stepwatch before that too: stepwatch %s ... stepwatch COMMAND"

// FindRole finds our place from the environment and the flags. nodes is 0 if it was not given, and rank -1.
func FindRole(nodes, rank int, address string) (Role, error) {
	index, size, mpi, launched := task()
	place := Role{Index: index, Size: size, Address: address}
	if text := os.Getenv(ContactVariable); text != "" && launched && nodes == 0 {
		if place.Outer = new(Contact); json.Unmarshal([]byte(text), place.Outer) != nil {
			return place, errors.New("cannot read " + ContactVariable + "; is the outer stepwatch of another version?")
		}
		return place, nil
	}
	if secret := os.Getenv(SecretVariable); secret != "" && len(secret) < minSecret {
		return place, fmt.Errorf("%s is too short: use at least %d random characters", SecretVariable, minSecret)
	}
	if kubernetes, set := number("JOB_COMPLETION_INDEX"); rank < 0 && set {
		rank = kubernetes
	} else if rank < 0 && launched {
		rank = index
	}
	inStep := launched && !mpi && os.Getenv("SLURM_PTY_PORT") == ""
	switch {
	case nodes > 1 && (rank < 0 || rank >= nodes):
		return place, fmt.Errorf("--nodes %d needs a --node-rank from 0 to %d", nodes, nodes-1)
	case nodes > 1 && address == "" && !inStep:
		return place, errors.New("--nodes needs --leader HOST:PORT, the address of the node with --node-rank 0")
	case nodes > 1:
		place.Index, place.Size, place.Peers = rank, nodes, true
	case nodes == 0 && inStep && size > 1:
		place.Peers, place.Local = true, os.Getenv("SLURM_STEP_NUM_NODES") == "1"
	case nodes == 0 && mpi && size > 1:
		place.Size, place.CannotRestartReason = 1, fmt.Sprintf(restartOutside, "mpirun")
	default:
		place.Index, place.Size = 0, 1
	}
	place.Meeting = cmp.Or(address, "step-"+os.Getenv("SLURM_STEP_ID")+"-"+os.Getenv("SLURM_RESTART_COUNT"))
	return place, nil
}
