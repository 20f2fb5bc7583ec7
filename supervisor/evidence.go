package supervisor

import (
	"stepwatch/record"
	"stepwatch/supervisor/evidence"
)

// This file stores the evidence that belongs to no incident. closeIncident stores the rest.

// savePauseEvidence ends the recording of a quiet period that the job has survived. It stores the recording if that
// period is among the run's longest.
func (r *run) savePauseEvidence() {
	recording := r.recorder.Take()
	if recording == nil {
		return
	}
	if number, replaces, keep := r.pauses.Offer(recording); keep {
		r.record.SavePauseEvidence(number, replaces, encoderOf(recording, evidence.Outcome{}))
	}
}

// saveEndEvidence stores why the run has ended, unless an incident has just taken that evidence.
func (r *run) saveEndEvidence() {
	if recording := r.recorder.Take(); recording != nil {
		r.record.SaveEndEvidence(encoderOf(recording, evidence.Outcome{ExitCode: r.exitCode}))
	}
}

// encoderOf leaves the work of encoding a recording to the record's goroutine.
func encoderOf(recording *evidence.Recording, outcome evidence.Outcome) record.EncodeFunc {
	return func() ([]byte, error) { return recording.File(outcome).Encode() }
}
