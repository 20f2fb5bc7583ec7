package diagnose

// Cause is why a job has failed.
type Cause string

// The causes. docs/causes.md explains each.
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

// MayHangOnGPU reports whether a stall with this cause may come from a kernel that does not end.
func (c Cause) MayHangOnGPU() bool {
	return c == DeviceHang || c == CollectiveHang || c == CollectiveMismatch
}

// IsLostNode reports whether the reason of a fault or a finding is that its node does not answer.
func IsLostNode(reason string) bool { return reason == string(NodeLost) }

// Cancelled is a cause that only a saved log can have. A live run that is cancelled has no incident.
const Cancelled Cause = "cancelled"
