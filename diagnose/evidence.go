// Package diagnose is pure: evidence goes in, and a cause with its culprits comes out. What it knows of
// particular libraries is in the tables of signatures.go and errors.go.
package diagnose

import (
	"strings"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
)

// Cause is why a job has failed. docs/causes.md explains each.
type Cause string

// The causes.
const (
	RankStuck          Cause = "rank-stuck"
	CollectiveMismatch Cause = "collective-mismatch"
	CollectiveHang     Cause = "collective-hang"
	DeviceHang         Cause = "device-hang"
	GPUFault           Cause = "gpu-fault"
	Dataloader         Cause = "dataloader"
	Storage            Cause = "storage"
	Lock               Cause = "lock"
	Rendezvous         Cause = "rendezvous"
	RankDied           Cause = "rank-died"
	Crash              Cause = "crash"
	OOM                Cause = "oom"
	ExitHang           Cause = "exit-hang"
	InputWait          Cause = "input-wait"
	OutputBlocked      Cause = "output-blocked"
	NodeLost           Cause = "node-lost"
	Unknown            Cause = "unknown"
)

// Evidence is what was seen of a job at one moment. All but Processes may be missing.
type Evidence struct {
	Time time.Time
	// Processes has parents before their children. Only a rank's own process carries its number.
	Processes []stacks.Process
	// WorldSize is the number of ranks in the whole job, and LocalSize that on this node. Either may be 0.
	WorldSize, LocalSize int
	// PythonStates holds the Insight of each Python process, by pid.
	PythonStates  map[int]PythonState
	Communicators []nccl.Communicator
	// RankExits lists the ranks that have ended, the first to do so first.
	RankExits []RankExit
	// Errors are the lines since the last progress that speak of a failure.
	Errors []ErrorLine
	// GPUWork says which of the job's GPUs is computing, if one is.
	GPUWork string
	// Devices names, by pid, the GPU that a process would be waiting for.
	Devices map[int]string
	// Fault tells of a fault on a GPU that may be the job's, and OOMKill of a kill for lack of memory.
	Fault   probes.Fault
	OOMKill string
	// OutputBlocked means that we cannot get rid of the job's output. Outputs are the files, as /proc
	// names them, that the job writes to without us.
	OutputBlocked bool
	Outputs       []string
	// SilentNodes names the nodes that do not answer, and KilledNodes those whose stepwatch was killed. Partial means
	// that there are others of which we know nothing.
	SilentNodes, KilledNodes []string
	RanksOutOfSight          bool
	// Phases has the phase that each rank has declared, by rank.
	Phases map[int]string
	// ReplaceableRankMissingSince is when a look first missed a rank that the launcher would start again by
	// itself. It is zero if no such rank is missing.
	ReplaceableRankMissingSince time.Time
	// Interactive means that standard input is a terminal.
	Interactive bool
}

// PythonState is what is known of the inside of a Python process.
type PythonState struct {
	Error    string // the exception that has ended the script
	Handling string // the exception that the script is handling
	// Rendezvous is set while it waits in init_process_group.
	Rendezvous *stacks.Rendezvous
	// Joined has the number of the last collective that it issued, by process group.
	Joined  map[string]int64
	Pending []Operation // oldest first
}

// Operation is a collective, or a send or receive, that has not finished.
type Operation struct {
	Group   string  `json:"group"`
	Members RankSet `json:"members"`
	Name    string  `json:"operation"`
	Number  int64   `json:"number"`
	P2P     bool    `json:"p2p"`
}

// RankExit is the end of a rank.
type RankExit struct {
	Rank, PID int
	// Error is its uncaught exception. Sudden means that it did not get to run its exit handlers.
	Error  string
	Sudden bool
	// Status describes its exit status, if that is known: "exit code 3" or "SIGSEGV".
	Status string
	// Time is when it ended, or was first missed. Host is set in a job of many nodes.
	Time time.Time
	Host string
}

// ErrorLine is a line of output, and the rank that printed it or -1.
type ErrorLine struct {
	Rank int
	Text string
}

// Diagnosis explains a failure.
type Diagnosis struct {
	Cause    Cause  `json:"cause"`
	Culprits []int  `json:"culprits"`
	Summary  string `json:"summary"`
	// Groups holds the ranks by their main thread's stack, the odd ones first.
	Groups []Group  `json:"groups"`
	Notes  []string `json:"notes,omitempty"`
	// Device names the GPU of a device hang, if there is only one.
	Device string `json:"device,omitempty"`
	// Error is the first error of the first rank to fail.
	Error string `json:"error,omitempty"`

	// Node is the first culprit's, in a job of many. At is when the first rank failed, if that is known.
	Node     string    `json:"-"`
	FailedAt time.Time `json:"-"`
	// Proof is not empty if the job can never go on, and is the same as long as the evidence is.
	Proof string `json:"-"`
	// NoRetryReason says why a restart cannot help, if that is known.
	NoRetryReason string `json:"-"`
	// Transient means that a restart may help, even though the job has not made a step.
	Transient bool `json:"-"`
	// WaitsForUser means that the job waits for a person or a reader, and must be left to do so.
	WaitsForUser bool `json:"-"`
	// WaitsForUnseenRanks means that it waits for ranks that we cannot see.
	WaitsForUnseenRanks bool `json:"-"`

	killed bool // the first to fail was ended from outside
}

// Assessment is the part of a diagnosis on which decisions depend.
type Assessment struct {
	Cause Cause
	// FailureKey is equal for two failures of the same kind.
	FailureKey string
	// RetryOnce marks what is usually a bug, and gets one more try in case it was a race.
	RetryOnce bool
	// The rest is as in Diagnosis.
	Proof, NoRetryReason, Device string
	Transient                    bool
}

// Assess sums a diagnosis up.
func (d Diagnosis) Assess() Assessment {
	kind, _, _ := strings.Cut(d.Error, ":")
	return Assessment{
		Cause: d.Cause, FailureKey: strings.TrimSpace(string(d.Cause) + " " + kind), Proof: d.Proof, NoRetryReason: d.NoRetryReason, Device: d.Device, Transient: d.Transient,
		RetryOnce: d.Cause == CollectiveMismatch || d.Cause == Rendezvous || d.Cause == OOM || d.Error != "" && classOf(d.Error).retry == once,
	}
}

// Group is a set of ranks that are at the same place.
type Group struct {
	Ranks  []int          `json:"ranks"`
	PIDs   []int          `json:"pids"`
	Frames []stacks.Frame `json:"frames"` // of the first of them, innermost first
	// Hosts are their nodes, in a job of many, and GPU is that of the first.
	Hosts []string `json:"hosts,omitempty"`
	GPU   string   `json:"gpu,omitempty"`
	// Location is the innermost frame of the user's own code.
	Location string `json:"place,omitempty"`
	// Waits names the communication in which they wait. Otherwise Doing says what they do.
	Waits string `json:"waits,omitempty"`
	Doing string `json:"doing,omitempty"`
}
