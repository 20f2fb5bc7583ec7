package record

import (
	"cmp"
	"time"
)

// Run is a run directory as it was read. Its JSON form is the output of "stepwatch report --json".
type Run struct {
	Format int    `json:"format"`
	Dir    string `json:"dir"`
	// Log is the path of the run's log. Unlike Dir, it still means this run when a later run has joined it in Dir.
	Log string `json:"-"`
	// ShortPath is the shortest path by which Read finds this run, and no later run in Dir.
	ShortPath string   `json:"-"`
	Command   []string `json:"command"`
	Host      string   `json:"host"`
	PID       int      `json:"pid"`
	// Nodes has the sorted names of all nodes on which a part of stepwatch has run, with Host among them.
	Nodes []string `json:"nodes"`
	// State is how the run stood when it was read. It is any state of a Status but Ended, or else says how the run
	// has ended, as Finished does.
	State string `json:"state"`
	// LastSeen is the latest time in the run's log and status.
	LastSeen time.Time `json:"last_seen"`
	// QuietSeconds is the time since the last progress of a run that is Running. It is 0 in any other state.
	QuietSeconds float64 `json:"quiet_seconds,omitempty"`
	// Slurm is the Slurm job in which the run took place, or nil.
	Slurm *SlurmJob `json:"slurm,omitempty"`
	// MachineID, ProcessStart and EvidenceFormat come from the RunStarted event.
	MachineID      string    `json:"-"`
	ProcessStart   uint64    `json:"-"`
	EvidenceFormat int       `json:"-"`
	Started        time.Time `json:"started"`
	// Ended and ExitCode are missing while the run lasts, and if stepwatch was killed.
	Ended     time.Time  `json:"ended,omitzero"`
	ExitCode  *int       `json:"exit_code"`
	Attempts  []Attempt  `json:"attempts"`
	Incidents []Incident `json:"incidents"`
	// Notices are the warnings and signals, and the stalls whose incident was never written.
	Notices []Event `json:"notices"`
	// TimeLimit says how Slurm's time limit has ended the run, or is empty.
	TimeLimit string `json:"time_limit,omitempty"`
	// Damage lists the parts that could not be read, or were estimated.
	Damage []string `json:"damage,omitempty"`

	// decisions counts the incidents that the log tells of. endedUndecided means that no incident has followed the end
	// of the last attempt.
	decisions      int
	endedUndecided bool
	// outcome comes from the RunEnded event. The first release did not store it.
	outcome Outcome
	logID   fileID
}

// Attempt is one start of the command.
type Attempt struct {
	Number    int       `json:"number"`
	PID       int       `json:"pid"`
	Started   time.Time `json:"started"`
	FirstStep time.Time `json:"first_step,omitzero"`
	Ended     time.Time `json:"ended,omitzero"`
	LastStep  *int64    `json:"last_step,omitempty"`
	ExitCode  *int      `json:"exit_code,omitempty"`
	// Steps has the step at some moments, which lie further apart as the run gets longer.
	Steps      []StepAt  `json:"steps,omitempty"`
	LastStepAt time.Time `json:"last_step_at,omitzero"`
	// Origin is the number of steps that were done before the attempt's first, or nil if that is unknown.
	Origin *int64 `json:"origin,omitempty"`
	// EarlierBestStep is the highest step of the job's earlier attempts, also before a requeue. It is set only
	// if the origin of the attempt or of a relaunch is known.
	EarlierBestStep *int64 `json:"earlier_best_step,omitempty"`
	// Rescue is the last rescue that was tried since the attempt's start or its last relaunch, or nil.
	Rescue *Rescue `json:"rescue,omitempty"`
	// Relaunches lists the launcher's own restarts that came after at least one step.
	Relaunches []Relaunch `json:"relaunches,omitempty"`
	// Slowdowns lists the periods in which the steps came at less than half their usual rate.
	Slowdowns []Slowdown `json:"slowdowns,omitempty"`
	// Warm means that the attempt was forked from a standby, on at least one node. WarmNotes say why it was not, and
	// what became of the standby meanwhile.
	Warm      bool     `json:"warm,omitempty"`
	WarmNotes []string `json:"warm_notes,omitempty"`
	// Control is the path of the attempt's control socket.
	Control string `json:"-"`
}

// Relaunch is a launcher's own restart of its ranks, as under torchrun's --max-restarts.
type Relaunch struct {
	// Time is when the new ranks were first seen.
	Time time.Time `json:"time"`
	// Origin is the number of steps that were done before the first step of the new ranks, or nil if that is unknown.
	Origin *int64 `json:"origin,omitempty"`
	// Rescue is the last rescue that was tried in the old ranks, or nil.
	Rescue *Rescue `json:"rescue,omitempty"`
}

// StepAt is the step at one moment.
type StepAt struct {
	Time time.Time `json:"time"`
	Step int64     `json:"step"`
}

// apply adds what one event of the log says. It ignores the kinds of event that a later version may add.
func (r *Run) apply(e Event) {
	r.Started = cmp.Or(r.Started, e.Time) // The log may have lost its first line.
	r.noteTime(e.Time)
	attempt := r.attemptOf(e)
	switch e.Kind {
	case RunStarted:
		r.Format = e.Format
		r.EvidenceFormat = e.EvidenceFormat
		r.Command = e.Command
		r.Host = e.Host
		r.PID = e.PID
		r.Slurm = e.Slurm
		r.MachineID = e.MachineID
		r.ProcessStart = e.ProcessStart
		r.Started = e.Time
	case AttemptStarted:
		r.Attempts = append(r.Attempts, Attempt{Number: e.Attempt, PID: e.PID, Started: e.Time, Control: e.Control})
	case NodesJoined:
		r.Nodes = append(r.Nodes, e.Nodes...)
	case StartedWarm:
		attempt.Warm = true
	case Resumed:
		if last := len(attempt.Relaunches) - 1; last >= 0 {
			attempt.Relaunches[last].Origin = e.Step
		} else {
			attempt.Origin = e.Step
		}
		attempt.EarlierBestStep = e.BestStep
	case Relaunched:
		attempt.Relaunches = append(attempt.Relaunches, Relaunch{Time: e.Time, Rescue: attempt.Rescue})
		attempt.Rescue = nil
	case RescueEnded:
		attempt.Rescue = e.Rescue
	case SlowedDown, SpedUp:
		attempt.applySlowdown(e)
	case TimeLimitReached:
		r.TimeLimit = e.Message
	case WarmNoted:
		attempt.WarmNotes = append(attempt.WarmNotes, e.Message)
	case FirstStep, Progressed:
		attempt.FirstStep = cmp.Or(attempt.FirstStep, e.Time)
		if e.Step != nil {
			attempt.Steps = append(attempt.Steps, StepAt{e.Time, *e.Step})
			attempt.LastStep = e.Step
			attempt.LastStepAt = e.Time
		}
	case AttemptEnded:
		attempt.Ended = e.Time
		attempt.LastStep = e.Step
		attempt.ExitCode = e.ExitCode
		r.endedUndecided = true
	case RunEnded:
		r.Ended = e.Time
		r.ExitCode = e.ExitCode
		r.outcome = e.Outcome
	case Warned, Signalled, Stalled:
		r.Notices = append(r.Notices, e)
	case Decided:
		r.decisions++
		r.endedUndecided = false
	}
}

// attemptOf returns the attempt to which an event belongs. If the line with that attempt's start was lost, the
// result is a placeholder that is no part of the run.
func (r *Run) attemptOf(e Event) *Attempt {
	last := len(r.Attempts) - 1
	if last >= 0 && r.Attempts[last].Number == e.Attempt {
		return &r.Attempts[last]
	}
	return &Attempt{}
}
