package record

// WarningKind names a warning that calls for a person. Such a warning also reaches the --on-warning command.
type WarningKind string

// The kinds of warning. docs/notifications.md explains each.
const (
	WarningNaNLoss  WarningKind = "nan-loss"
	WarningSlowdown WarningKind = "slowdown"
	WarningSlowRank WarningKind = "slow-rank"
)
