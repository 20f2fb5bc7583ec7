package machine

import (
	"maps"
	"time"

	"stepwatch/diagnose"
	"stepwatch/restart"
)

// State is all that a machine remembers. An evidence file stores the State from which its events are replayed,
// so the JSON keys must stay. Every time in it but LastEventAt is a reading of Clock.
type State struct {
	Stage stage `json:"stage"`
	// LastEventAt is the time of the last event, by the owner's clock.
	LastEventAt time.Duration `json:"last_event_at"`
	// Clock is the machine's own time. It advances by at most MaxGap from one event to the next.
	Clock time.Duration `json:"clock"`

	Budget restart.Budget `json:"budget"`
	// PreviousDevice is Budget.Previous.Device, which a stored budget leaves out.
	PreviousDevice string `json:"previous_device,omitempty"`
	// LastColdFailureKey is as in restart.Failure.
	LastColdFailureKey string `json:"last_cold_failure_key,omitempty"`
	// NextLaunchAt is the end of the backoff before a restart.
	NextLaunchAt time.Duration `json:"next_launch_at,omitempty"`
	// CancelSignal is the signal that told the run to end, or 0.
	CancelSignal int `json:"cancel_signal,omitempty"`
	// LongestIdle is the longest idle time that the job has survived. SlowestStart is the longest time from a
	// launch to its first step.
	LongestIdle  time.Duration `json:"longest_idle,omitempty"`
	SlowestStart time.Duration `json:"slowest_start,omitempty"`
	// LongestStepGap is the longest time between two steps that the job has survived.
	LongestStepGap time.Duration `json:"longest_step_gap,omitempty"`
	// WarnedNoStep means that the user has been told that the run has shown no step.
	WarnedNoStep bool `json:"warned_no_step,omitempty"`
	// HasAdvanced means that an attempt of this run has made new progress before it has failed.
	HasAdvanced bool           `json:"has_advanced,omitempty"`
	TimeLimit   timeLimitState `json:"time_limit,omitzero"`

	// Attempt and Watch begin anew at each launch.
	Attempt attemptState `json:"attempt"`
	Watch   watchState   `json:"watch"`
}

// stage is how far a run has come. The package's comment has the order of the stages.
type stage string

const (
	stageNew              stage = ""
	stageChecking         stage = "checking"
	stageRunning          stage = "running"
	stageSavingForRequeue stage = "saving"
	stageKilling          stage = "killing"
	stageProbing          stage = "probing"
	stageCordoning        stage = "cordoning"
	stageBackoff          stage = "backoff"
	stageFinished         stage = "finished"
)

// attemptState is how far one attempt has come, and how it has failed.
type attemptState struct {
	Number    int           `json:"number"`
	StartedAt time.Duration `json:"started_at"`

	// Visibility is what the nodes have last said of what they can see.
	Visibility diagnose.Visibility `json:"visibility,omitzero"`

	// Stepped means that the attempt has made a step or advanced a progress bar. MadeRealStep leaves bars out.
	Stepped      bool `json:"stepped,omitempty"`
	MadeRealStep bool `json:"made_real_step,omitempty"`
	// Relaunched means that the launcher has replaced its ranks, and that the new ranks have yet to step.
	Relaunched  bool          `json:"relaunched,omitempty"`
	FirstStepAt time.Duration `json:"first_step_at,omitempty"`
	LastStepAt  time.Duration `json:"last_step_at,omitempty"`
	LastStep    int64         `json:"last_step,omitempty"`
	BestStep    int64         `json:"best_step,omitempty"`

	// NotifiedUntil is the time until which an exit is taken for the job's answer to USR1 or USR2.
	NotifiedUntil     time.Duration `json:"notified_until,omitempty"`
	Exited            bool          `json:"exited,omitempty"`
	ExitedAfterNotice bool          `json:"exited_after_notice,omitempty"`
	ExitCode          int           `json:"exit_code,omitempty"`

	// Detection has no Trigger until the attempt has failed. Assessment explains that failure.
	Detection  Detection           `json:"detection,omitzero"`
	Assessment diagnose.Assessment `json:"assessment,omitzero"`
	// KilledForRequeue means that the command was still running when it had to end before the time limit.
	KilledForRequeue bool `json:"killed_for_requeue,omitempty"`
	// Gone means that the attempt's processes have ended, and End is the event that reported that.
	Gone bool          `json:"gone,omitempty"`
	End  ProcessesGone `json:"end,omitzero"`
	// Decision is the ledger's decision about the failure.
	Decision restart.Decision `json:"decision,omitzero"`
}

// watchState holds what decides when to look at a running attempt, and when the attempt has stalled.
type watchState struct {
	// ProgressAt is the time of the last progress. ActiveAt is the time of the last progress or work.
	ProgressAt time.Duration `json:"progress_at"`
	ActiveAt   time.Duration `json:"active_at"`
	// GPUBusyInSameCall means that since CPUActiveAt the only work has been that of a GPU whose host stays in one call.
	GPUBusyInSameCall bool          `json:"gpu_busy_in_same_call,omitempty"`
	CPUActiveAt       time.Duration `json:"cpu_active_at,omitempty"`
	// GapBeganAt is the time of the last step, change of phase, relaunch, or output before the first step. The
	// counters of batches, saves and compilations do not move it.
	GapBeganAt time.Duration `json:"gap_began_at,omitempty"`
	// WarnedBusy means that the time since GapBeganAt has had its warning.
	WarnedBusy bool `json:"warned_busy,omitempty"`
	// MayTimeOutUntil is the time until which an exit may still follow from a collective timeout, because a look has
	// found ranks waiting for others.
	MayTimeOutUntil time.Duration `json:"may_time_out_until,omitempty"`
	// DeadlinesReset means that resetDeadlines, and not progress, has last set ProgressAt, as during a suspension. The
	// quiet period is then not over.
	DeadlinesReset bool `json:"deadlines_reset,omitempty"`
	// RecentGaps are the times between the last signs of progress, the newest first.
	RecentGaps [8]time.Duration `json:"recent_gaps"`
	// PhaseTimeout is the timeout that the job's declared phases ask for, or nil.
	PhaseTimeout *time.Duration    `json:"phase_timeout,omitempty"`
	Ranks        map[int]rankState `json:"ranks,omitempty"`

	// HasSample means that a series of looks has begun, so the next look has a sample to compare with. Each look of a
	// series is compared with the earlier ones, and a series ends when all ranks make progress again.
	HasSample bool `json:"has_sample,omitempty"`
	// SeriesFollowsLaggingRanks means that the series has had a look while the job advanced and only some ranks lagged.
	SeriesFollowsLaggingRanks bool `json:"series_follows_lagging_ranks,omitempty"`
	// Looking means that a Look has not been answered yet.
	Looking     bool          `json:"looking,omitempty"`
	LookBeganAt time.Duration `json:"look_began_at,omitempty"`
	LookEndedAt time.Duration `json:"look_ended_at,omitempty"`
	// Proof is the proof of a deadlock that every look has found since ProofSince, or is empty.
	Proof      string        `json:"proof,omitempty"`
	ProofSince time.Duration `json:"proof_since,omitempty"`

	// LooksPaused means that the job is writing a checkpoint that stepwatch has asked for, and is not looked at
	// meanwhile.
	LooksPaused bool `json:"looks_paused,omitempty"`

	// FaultDeadline is when a fault of the hardware ends the attempt even without a look. It is 0 without a fault.
	FaultDeadline    time.Duration `json:"fault_deadline,omitempty"`
	RestartRequested bool          `json:"restart_requested,omitempty"`
	// Warned means that this quiet period has had its warning.
	Warned bool `json:"warned,omitempty"`
	// Reported means that this quiet period has had its incident, and that the job was left running, as with --observe.
	Reported bool `json:"reported,omitempty"`
}

// rankState follows one rank, so that its silence is noticed while other ranks advance. Its times mean what
// those of watchState do. Reported means that the rank's silence has had its warning or its incident.
type rankState struct {
	ProgressAt time.Duration `json:"progress_at"`
	ActiveAt   time.Duration `json:"active_at"`
	Reported   bool          `json:"reported,omitempty"`
}

// IsRunning reports whether the job was running in this state, and had not been killed.
func (s State) IsRunning() bool { return s.Stage == stageRunning }

// State returns a copy of all that the machine remembers.
func (m *Machine) State() State {
	state := m.state
	state.Watch.Ranks = maps.Clone(state.Watch.Ranks)
	state.PreviousDevice = state.Budget.Previous.Device
	return state
}

// Restore returns a machine that goes on from a state.
func Restore(config Config, state State) *Machine {
	m := &Machine{config: config, state: state}
	m.state.Budget.Previous.Device = state.PreviousDevice
	m.state.Watch.Ranks = map[int]rankState{}
	maps.Copy(m.state.Watch.Ranks, state.Watch.Ranks)
	return m
}
