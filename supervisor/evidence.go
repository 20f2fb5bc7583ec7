package supervisor

import (
	"time"

	"stepwatch/record"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/node"
)

// This file stores the evidence that belongs to no incident. closeIncident stores the rest.

// endRecording ends the recording of a quiet period that the job has survived, if there is one. It stores the recording
// if that period is among the run's longest.
func (r *run) endRecording() {
	recording := r.recorder.Take()
	if recording == nil {
		return
	}
	if number, replaces, keep := r.pauses.Offer(recording); keep {
		r.record.SavePauseEvidence(number, replaces, encoderOf(recording, evidence.Outcome{}))
	}
	if recording.Looks() > 0 {
		r.releaseMemoryIfDue()
	}
}

// releaseMemoryPeriod keeps a job whose every step is a pause from causing a garbage collection with each step.
const releaseMemoryPeriod = time.Minute

// releaseMemoryIfDue gives back the memory that the looks of a pause have used, once their evidence has been written.
func (r *run) releaseMemoryIfDue() {
	if time.Since(r.memoryReleasedAt) < releaseMemoryPeriod {
		return
	}
	r.memoryReleasedAt = time.Now()
	r.record.Enqueue(func() error {
		node.ReleaseMemory()
		return nil
	})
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
