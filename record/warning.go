package record

import "time"

// WarningKind names a warning that calls for a person. Such a warning also reaches the --on-warning command.
type WarningKind string

// The kinds of warning. docs/notifications.md explains each.
const (
	WarningNaNLoss          WarningKind = "nan-loss"
	WarningSlowdown         WarningKind = "slowdown"
	WarningSlowRank         WarningKind = "slow-rank"
	WarningStall            WarningKind = "stall"
	WarningBusy             WarningKind = "busy"
	WarningNoSteps          WarningKind = "no-steps"
	WarningNoHook           WarningKind = "no-hook"
	WarningUnseenRanks      WarningKind = "unseen-ranks"
	WarningUnreadableStacks WarningKind = "unreadable-stacks"
	WarningNoResume         WarningKind = "no-resume"
	WarningHalfWritten      WarningKind = "half-written"
	WarningTimeLimit        WarningKind = "time-limit"
	WarningNodeHealth       WarningKind = "node-health"
)

// Warning is what the --on-warning command reads on its standard input.
type Warning struct {
	Format int         `json:"format"`
	Time   time.Time   `json:"time"`
	Kind   WarningKind `json:"warning"`
	// Summary is the warning as it was printed.
	Summary string `json:"summary"`
	// Host is the node of the stepwatch that gives the warning.
	Host    string `json:"host"`
	Attempt int    `json:"attempt"`
	// Step is nil if the attempt has made no step.
	Step  *int64    `json:"step"`
	Dir   string    `json:"dir"`
	Slurm *SlurmJob `json:"slurm,omitempty"`
}
