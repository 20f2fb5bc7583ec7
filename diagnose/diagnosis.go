package diagnose

import (
	"slices"
	"strings"
	"time"

	"stepwatch/probes/stacks"
)

// Diagnosis explains a failure. The fields with a JSON key are part of a stored incident. The others serve the
// decisions that follow the failure.
type Diagnosis struct {
	Cause Cause `json:"cause"`
	// Culprits are the ranks to blame, in ascending order.
	Culprits []int `json:"culprits"`
	// Summary explains the failure in one line, for people.
	Summary string `json:"summary"`
	// Groups holds the ranks by the stack of their main thread. The culprits come first, then the rarest stacks.
	Groups []Group `json:"groups"`
	// Notes are further lines for people.
	Notes []string `json:"notes,omitempty"`
	// Device names the GPU of a device hang, if only one rank hangs.
	Device string `json:"device,omitempty"`
	// Kernel names the GPU kernel of a device hang, if a core dump has shown it.
	Kernel string `json:"kernel,omitempty"`
	// Error is the first error of the first rank to fail.
	Error string `json:"error,omitempty"`

	// Node is the node of the first culprit, in a job of many nodes.
	Node string `json:"-"`
	// FailedAt is when the first rank failed, in UTC, or zero if that is unknown.
	FailedAt time.Time `json:"-"`
	// Proof is not empty if the job can never go on. It stays the same for as long as the evidence does.
	Proof string `json:"-"`
	// NoRetryReason says why a restart cannot help, if that is known.
	NoRetryReason string `json:"-"`
	// RetryOnce means that Error is usually a bug, but is worth one more try in case it was a race.
	RetryOnce bool `json:"-"`
	// Transient means that a restart may help, even though the job has not made a step.
	Transient bool `json:"-"`
	// ServiceOutage means that a remote service has failed, and needs time before the job tries again.
	ServiceOutage bool `json:"-"`
	// NeedsExplaining means that NoRetryReason is printed, even if the job has not made a step.
	NeedsExplaining bool `json:"-"`
	// WaitsForUser means that the job waits for a person, or for a reader of its output, and must be left to wait.
	WaitsForUser bool `json:"-"`
	// WaitsForUnseenRanks means that the job may be waiting for ranks that stepwatch cannot see.
	WaitsForUnseenRanks bool `json:"-"`
	// BackgroundFailures describes the threads, tasks and children of the first culprit that have failed.
	BackgroundFailures []string `json:"-"`
	// TimedOut is set if a rank has reported that its wait for other ranks has timed out.
	TimedOut *TimeoutReports `json:"-"`
	// Placements has all live ranks, if the cause is one that the kernels on their GPUs may explain.
	Placements []Placement `json:"-"`
}

// Placement says where a rank runs. Host is set only in a job of many nodes, and Device only if the GPU is known.
type Placement struct {
	Rank   int
	Host   string
	Device string
}

// Group is a set of ranks that are at the same location in the program. That is the location of their main threads,
// unless they wait in a collective of another thread's.
type Group struct {
	Ranks []int `json:"ranks"`
	PIDs  []int `json:"pids"`
	// Frames is the stack of the first rank, with the innermost frame first.
	Frames []stacks.Frame `json:"frames"`
	// Hosts are the nodes of the ranks, in a job of many nodes.
	Hosts []string `json:"hosts,omitempty"`
	// GPU is the GPU of the first rank.
	GPU string `json:"gpu,omitempty"`
	// Location is the innermost frame of the user's own code.
	Location string `json:"place,omitempty"`
	// Waits names the communication in which the ranks wait for other ranks.
	Waits string `json:"waits,omitempty"`
	// Doing says what the ranks do instead, if Waits is empty.
	Doing string `json:"doing,omitempty"`
}

// Assessment is the part of a diagnosis on which decisions depend.
type Assessment struct {
	Cause Cause `json:"cause,omitempty"`
	// FailureKey is equal for two failures of the same kind.
	FailureKey string `json:"failure_key,omitempty"`
	// RetryOnce marks a failure that is usually a bug. The job gets one more try, in case the failure was a race.
	RetryOnce bool `json:"retry_once,omitempty"`

	// The remaining fields are as in Diagnosis.
	Proof           string `json:"proof,omitempty"`
	NoRetryReason   string `json:"no_retry_reason,omitempty"`
	Device          string `json:"device,omitempty"`
	Transient       bool   `json:"transient,omitempty"`
	ServiceOutage   bool   `json:"service_outage,omitempty"`
	NeedsExplaining bool   `json:"needs_explaining,omitempty"`
}

// Assess returns the part of the diagnosis on which decisions depend.
func (d Diagnosis) Assess() Assessment {
	exceptionType, _, _ := strings.Cut(d.Error, ":")
	causeDeservesOneRetry := d.Cause == CollectiveMismatch || d.Cause == Rendezvous || d.Cause == OOM
	return Assessment{
		Cause:           d.Cause,
		FailureKey:      strings.TrimSpace(string(d.Cause) + " " + exceptionType),
		RetryOnce:       causeDeservesOneRetry || d.RetryOnce,
		Proof:           d.Proof,
		NoRetryReason:   d.NoRetryReason,
		Device:          d.Device,
		Transient:       d.Transient,
		ServiceOutage:   d.ServiceOutage,
		NeedsExplaining: d.NeedsExplaining,
	}
}

// LocationOf says where in the program a rank is, or returns "".
func (d Diagnosis) LocationOf(rank int) string {
	for _, group := range d.Groups {
		if slices.Contains(group.Ranks, rank) {
			return group.Location
		}
	}
	return ""
}

// HasWaitingRanks reports whether any rank waits for other ranks.
func (d Diagnosis) HasWaitingRanks() bool {
	return slices.ContainsFunc(d.Groups, func(group Group) bool { return group.Waits != "" })
}
