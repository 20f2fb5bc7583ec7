package diagnose

import (
	"fmt"
	"slices"
)

// This file explains a job whose own collective timeout has fired. The ranks that report such a timeout are victims.
// They abort or exit, and the launcher then ends the culprit, so the last look and the exit both show the wrong ranks.
// What counts is what the looks have shown before the timeout.

// StallMemory remembers what the looks of one quiet period have shown before any timeout. The zero value is ready.
type StallMemory struct {
	// stall is the judgement of the last look at which ranks waited for others, or has no cause.
	stall Judgement
	// looksSinceWork counts the looks since a culprit was last seen to work. hasWorked is false if none ever was.
	looksSinceWork int
	hasWorked      bool
}

// ReviseLook takes the judgement of a look. After a timeout, it returns that judgement with the diagnosis and the
// stacks of the stall that has led to the timeout.
func (m *StallMemory) ReviseLook(look Judgement) Judgement {
	if look.Diagnosis.TimedOut == nil {
		m.remember(look)
		return look
	}
	if look.Diagnosis.explainsTimeout() {
		return look
	}
	proof := look.Diagnosis.Proof
	look.Diagnosis = m.explainTimeout(look.Diagnosis)
	look.Diagnosis.Proof = proof
	if m.stall.Diagnosis.Cause != "" {
		look.Processes = m.stall.Processes
	}
	return look
}

// ReviseExit takes the diagnosis of an exit. After a timeout, it returns the stall that has led to the timeout.
func (m *StallMemory) ReviseExit(exit Diagnosis) Judgement {
	if exit.TimedOut == nil || exit.explainsTimeout() {
		return Judgement{Diagnosis: exit}
	}
	return Judgement{Diagnosis: m.explainTimeout(exit), Processes: m.stall.Processes, Phases: m.stall.Phases}
}

// explainsTimeout reports whether the diagnosis has found why the ranks have timed out.
func (d Diagnosis) explainsTimeout() bool {
	return d.Cause == NodeLost || d.Cause == GPUFault || d.Cause == OOM || d.WaitsForUser
}

func (m *StallMemory) remember(look Judgement) {
	d := look.Diagnosis
	if !d.HasWaitingRanks() {
		*m = StallMemory{}
		return
	}
	if !slices.Equal(d.Culprits, m.stall.Diagnosis.Culprits) {
		m.hasWorked = false
	}
	m.stall = look
	m.looksSinceWork++
	m.noteWork(look.Work)
}

// noteWork records whether a look has found the first culprit of the remembered stall at work.
func (m *StallMemory) noteWork(work Work) {
	d := m.stall.Diagnosis
	if work.WorkingRank == nil || work.GPUBusyInSameCall || len(d.Culprits) == 0 {
		return
	}
	// A rank that has died, or that waits for other ranks, is not among the idle ranks either.
	culprit := d.Culprits[0]
	isNotWaiting := func(group Group) bool { return group.Waits == "" && slices.Contains(group.Ranks, culprit) }
	if slices.ContainsFunc(d.Groups, isNotWaiting) && !slices.Contains(work.IdleRanks, culprit) && d.Cause != RankDied {
		m.hasWorked = true
		m.looksSinceWork = 0
	}
}

// explainTimeout explains a timeout by the remembered stall. afterwards is the diagnosis of the job's state after the
// timeout.
func (m *StallMemory) explainTimeout(afterwards Diagnosis) Diagnosis {
	// Work does not show at every look.
	const maxLooksSinceWork = 2
	reports := afterwards.TimedOut
	victims := reports.describeVictims()

	d := m.stall.Diagnosis
	switch {
	case d.Cause == "":
		d = reports.explain()
		d.Groups = afterwards.Groups
	case m.hasWorked && m.looksSinceWork <= maxLooksSinceWork:
		d.Cause = RankStuck
		d.Summary = fmt.Sprintf("%s healthy but slow, and still at work when the collective timeout of %s fired%s; %s",
			RanksWithVerb(d.Culprits, "was", "were"), victims, describePlace(d.Culprits, d.LocationOf(d.Culprits[0])),
			raiseTheTimeout)
		d.NoRetryReason = ""
	default:
		d.Summary += "; the collective timeout of " + victims + " then fired"
	}
	d.Notes = append(slices.Clone(d.Notes), "the timeout was reported as "+reports.Error)
	d.TimedOut = reports
	d.WaitsForUnseenRanks = afterwards.WaitsForUnseenRanks
	d.Transient = true // A stall is worth a restart before the first step too.
	return d
}

const raiseTheTimeout = "run stepwatch with --extend-timeouts, or give init_process_group a longer timeout"
