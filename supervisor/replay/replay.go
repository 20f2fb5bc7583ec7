// Package replay makes the decisions of a run again, from the evidence that the run has stored. It uses today's
// rules, state machine and restart policy, and needs nothing of the host on which the job ran.
//
// FromFile replays one evidence file. WriteFixture turns the files of a run into a test case, and the folders in
// testdata are such cases.
package replay

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/secret"
	"stepwatch/record"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/incident"
	"stepwatch/supervisor/machine"
)

// Result is what today's code makes of one evidence file.
type Result struct {
	// Outcome is that of the replay, and Recorded is that of the run itself.
	Outcome  evidence.Outcome `json:"outcome"`
	Recorded evidence.Outcome `json:"recorded"`
	// Same means that the two outcomes are equal.
	Same bool `json:"same"`
	// Incident is nil if the replay has had none.
	Incident *record.Incident `json:"incident,omitempty"`
	Looks    []Look           `json:"looks"`
	// QuietSeconds is the longest time without progress.
	QuietSeconds float64 `json:"quiet_seconds"`
	// ClosestSeconds is the least time that was left until a deadline, had the job kept the activity of its latest
	// look. ClosestTrigger is the trigger of that deadline. Both are empty if no deadline applied.
	ClosestSeconds *float64         `json:"closest_seconds,omitempty"`
	ClosestTrigger diagnose.Trigger `json:"closest_trigger,omitempty"`
	// AfterIncident means that the evidence begins after an incident of the same quiet period, as under --observe.
	AfterIncident bool `json:"after_incident,omitempty"`
	// Notes say where the evidence did not suffice, and what the replay did there.
	Notes []string `json:"notes,omitempty"`
}

// Look is the judgement of one look.
type Look struct {
	// Seconds is the time since the run began.
	Seconds  float64           `json:"seconds"`
	Activity diagnose.Activity `json:"activity"`
	// Reason is as in diagnose.Work.
	Reason string `json:"reason,omitempty"`
	// Cause is what the diagnosis would have been, had the job been ended at this look.
	Cause diagnose.Cause `json:"cause"`
}

// The notes of a Result.
const (
	noteGap = "the middle of the quiet period was not kept, " +
		"so the replay went on from the run's state after that gap"
	noteRecordedWork = "some samples were not stored, " +
		"so for some looks the replay used the nodes' recorded answer to \"working or idle\""
	noteWouldHaveWaited = "the run ended the job at a point where this version would have waited; " +
		"nothing shows what the job would have done next"
	noteWouldHaveKilled = "this version would have ended the job, which the run did not; " +
		"nothing shows what would have followed the kill"
	noteRedacted = "a part of the job's error was redacted in the evidence, which may explain the other outcome; " +
		"the run itself read the whole error"
	noteNoProbe  = "the run did not check the nodes, so the replay assumed that they were healthy"
	noteNoCordon = "the run did not ask whether it may cordon a node, so the replay assumed that it may"
)

// replayer stands in for the event loop. It carries out no effect, and gets every answer from the evidence.
type replayer struct {
	rules    *diagnose.Rules
	file     *evidence.File
	machine  *machine.Machine
	trackers *nodeTrackers
	builder  *incident.Builder
	result   Result

	// at is the time of the current input.
	at time.Duration
	// request is the pending Probe or ReserveCordon, or nil. assumeAnswers answers it if the evidence does not.
	request machine.Effect
	// finished means that the replay has its outcome.
	finished bool
	// killedByReplay means that the replay has ended the attempt.
	killedByReplay bool
	// killedByRun means that the run itself has ended the attempt, at or before the current input.
	killedByRun bool
}

// FromFile reads an evidence file and replays it. A file that someone has edited can hold states that no run gets
// into, so a panic of the rules or the machine becomes an error.
func FromFile(rules *diagnose.Rules, path string) (Result, error) {
	file, err := evidence.Read(path)
	if err != nil {
		return Result{}, err
	}
	var result Result
	if err := guard.Catch("replaying it", func() { result = FromEvidence(rules, file) }); err != nil {
		return Result{}, fmt.Errorf("cannot use %s: %w", path, err)
	}
	return result, nil
}

// FromEvidence replays an evidence file that has been read.
func FromEvidence(rules *diagnose.Rules, file *evidence.File) Result {
	r := &replayer{rules: rules, file: file, result: Result{Recorded: file.Outcome, Looks: []Look{}}}
	if len(rules.UserRules()) == 0 { // Rules that are given now replace those of the run.
		var problems []error
		r.rules, problems = rules.With(file.UserRules)
		for _, problem := range problems {
			r.note("one of the run's own rules was left out: " + problem.Error())
		}
	}
	for i, segment := range file.LoadSegments() {
		if r.finished || r.killedByReplay && segment.State.IsRunning() {
			break
		}
		if i == 0 {
			r.builder = incident.NewBuilder(file.Host, segment.State.Attempt.Number, file.Started)
		} else {
			r.note(noteGap)
		}
		r.replaySegment(segment)
	}
	r.assumeAnswers()
	if !r.finished && r.builder.IsOpen() {
		r.note(noteWouldHaveKilled)
		r.finishWith(*r.builder.Ensure(r.now()))
	}
	r.result.Same = r.result.Outcome.String() == r.result.Recorded.String()
	if !r.result.Same && r.result.HasRedactedError() {
		r.note(noteRedacted)
	}
	return r.result
}

// HasRedactedError reports whether the replay has had to judge an error of which a part was redacted.
func (r Result) HasRedactedError() bool {
	return r.Incident != nil && strings.Contains(r.Incident.Error, secret.Marker)
}

func (r *replayer) replaySegment(segment evidence.Segment) {
	r.machine = machine.Restore(r.file.Config, segment.State)
	r.trackers = newNodeTrackers(r.rules)
	r.result.AfterIncident = r.result.AfterIncident || r.machine.PassedDeadline()
	for input := range segment.Inputs {
		if r.killedByReplay && !r.killedByRun && isEnd(input.Event) {
			return // The job has ended by itself, so this end shows nothing of what the replay's kill would have done.
		}
		r.at = input.At
		r.killedByRun = r.killedByRun || input.Killed
		r.handle(r.rejudge(input))
		r.measureQuietPeriod()
		if input.Killed && !r.killedByReplay {
			r.note(noteWouldHaveWaited)
			r.finished = true
		}
		if r.finished {
			return
		}
	}
}

// isEnd reports whether an event is the exit of the command, or the end of the attempt's last process.
func isEnd(event machine.Event) bool {
	switch event.(type) {
	case machine.Exited, machine.ProcessesGone:
		return true
	}
	return false
}

// measureQuietPeriod notes how long the job has been quiet, and how close it has come to a deadline.
func (r *replayer) measureQuietPeriod() {
	// The last input of a pause is the progress that has ended it. It is skipped, since it resets the deadlines.
	hasJustProgressed := r.machine.Quiet() == 0 || r.machine.IsUneventful()
	if !r.machine.Watching() || hasJustProgressed {
		return
	}
	r.result.QuietSeconds = max(r.result.QuietSeconds, r.machine.Quiet().Seconds())
	if len(r.result.Looks) == 0 {
		return
	}
	trigger, left := r.machine.NextDeadline(r.result.Looks[len(r.result.Looks)-1].Activity)
	if trigger != "" && (r.result.ClosestSeconds == nil || left.Seconds() < *r.result.ClosestSeconds) {
		r.result.ClosestSeconds = new(left.Seconds())
		r.result.ClosestTrigger = trigger
	}
}

// rejudge returns an input's event, worked out again from the input's facts if it has any.
func (r *replayer) rejudge(input evidence.Input) machine.Event {
	switch event := input.Event.(type) {
	case machine.Looked:
		if input.Look != nil && !r.killedByReplay {
			return machine.NewLooked(event.Attempt, r.judgeLook(input.Look))
		}
	case machine.LaunchFailed:
		r.builder.AddLaunchFailure(event.Problem)
	case machine.Faulted:
		r.builder.AddFault(event.Fault)
	case machine.ProcessesGone:
		if input.Ending != nil {
			return event.WithExit(r.builder.AddEnd(r.rules.JudgeEnding(*input.Ending), input.Survivors))
		}
	case machine.Checked:
		if input.Health != nil {
			event.Fault = r.builder.AddHealth(*input.Health, r.now())
		}
		return event
	case machine.Probed:
		if input.Health != nil {
			event.Fault = r.builder.AddHealth(*input.Health, r.now())
		}
		return event
	}
	return input.Event
}

func (r *replayer) judgeLook(stored *evidence.Look) diagnose.Judgement {
	look := stored.Expand()
	if !r.trackers.recomputeWork(&look, stored.Fresh) {
		r.note(noteRecordedWork)
	}
	judgement := r.builder.AddLook(r.rules.JudgeLook(look), r.now())
	r.result.Looks = append(r.result.Looks, Look{
		Seconds:  r.at.Seconds(),
		Activity: judgement.Work.Activity,
		Reason:   judgement.Work.Reason,
		Cause:    judgement.Diagnosis.Cause,
	})
	return judgement
}

func (r *replayer) handle(event machine.Event) {
	for _, effect := range r.machine.Handle(r.at, event) {
		if r.finished {
			return
		}
		switch effect := effect.(type) {
		case machine.OpenIncident:
			r.builder.Open(effect.Detection, r.now())
		case machine.Kill:
			r.killedByReplay = r.killedByReplay || !effect.Leftovers
		case machine.Probe, machine.ReserveCordon:
			r.request = effect
		case machine.CloseIncident:
			r.finishWith(r.builder.Close(effect, r.now()))
		case machine.Finish:
			r.result.Outcome.ExitCode = &effect.Code
			r.finished = true
		}
	}
}

// assumeAnswers answers what the replay has asked and the run never did.
func (r *replayer) assumeAnswers() {
	for !r.finished && r.request != nil {
		request := r.request
		r.request = nil
		if _, isProbe := request.(machine.Probe); isProbe {
			r.note(noteNoProbe)
			r.handle(machine.Probed{})
		} else {
			r.note(noteNoCordon)
			r.handle(machine.CordonReserved{})
		}
	}
}

func (r *replayer) finishWith(closed record.Incident) {
	r.result.Incident = &closed
	r.result.Outcome = evidence.OutcomeOf(closed)
	r.finished = true
}

// now is the time of the current input on the leader's clock.
func (r *replayer) now() time.Time { return r.file.Started.Add(r.at) }

func (r *replayer) note(text string) {
	if !slices.Contains(r.result.Notes, text) {
		r.result.Notes = append(r.result.Notes, text)
	}
}
