package supervisor

// This file tells the record, and the user, how attempts have started under --warm-restart.

import (
	"fmt"
	"slices"

	"stepwatch/record"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/standby"
)

// handleWarmUpdate records what is new in the nodes' reports. The user is told only of what costs time.
func (r *run) handleWarmUpdate(update cluster.WarmUpdate) {
	a := r.attempt
	if update.Warm && !a.startedWarm {
		a.startedWarm = true
		r.appendEvent(record.Event{Kind: record.StartedWarm})
	}
	if update.WhyCold != "" && a.warm.WhyCold == "" && a.number > 1 {
		r.appendEvent(record.Event{Kind: record.WarmNoted, Message: "cold start: " + update.WhyCold})
		r.log.warn(fmt.Sprintf("attempt %d starts cold: %s", a.number, update.WhyCold))
	}
	if update.ProcessNote != "" && a.warm.ProcessNote == "" {
		r.log.warn(fmt.Sprintf("in attempt %d, %s", a.number, update.ProcessNote))
	}
	a.warm = update
	if update.WhyAbsent != "" && r.noteOnce("no standby: "+update.WhyAbsent) {
		r.log.warn("warning: there is no standby for a warm restart: " + update.WhyAbsent)
	}
	if update.Warning != "" && r.noteOnce(update.Warning) {
		r.log.warn("warning: " + update.Warning)
	}
	for _, note := range update.Notes {
		r.noteOnce(note)
	}
	if update.Applies && update.Stage == standby.Ready {
		r.noteOnce(update.Summary)
	}
}

// noteOnce adds a note on warm restarts to the record, and reports whether the note is new in this run.
func (r *run) noteOnce(note string) bool {
	if slices.Contains(r.warmNotes, note) {
		return false
	}
	r.warmNotes = append(r.warmNotes, note)
	r.appendEvent(record.Event{Kind: record.WarmNoted, Message: note})
	return true
}

// standbyStatus returns the value for record.Status.Standby.
func (a *attempt) standbyStatus() string {
	switch {
	case !a.warm.Applies:
		return ""
	case a.warm.Stage == standby.Ready:
		return record.StandbyReady
	case a.warm.Stage == standby.Preparing:
		return record.StandbyPreparing
	}
	return record.NoStandby
}
