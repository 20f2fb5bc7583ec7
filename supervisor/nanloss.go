package supervisor

import (
	"fmt"

	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// warnOfNaNLoss tells the user, once in a run, of a loss that stays NaN. Nothing is done to the job.
func (r *run) warnOfNaNLoss(loss node.NaNLoss) {
	if r.warned.nanLoss {
		return
	}
	r.warned.nanLoss = true
	summary := "the loss stays NaN"
	if loss.Step != nil {
		summary = fmt.Sprintf("the loss has been NaN since step %d", *loss.Step)
	}
	switch {
	case loss.FromStart:
		summary += "; no finite loss was seen in this attempt, so any checkpoint that it has resumed from may hold NaN"
	case loss.Checkpoint == "":
		summary += "; no checkpoint from before that was found"
	default:
		summary += "; the last checkpoint from before that is " + loss.Checkpoint
	}
	const reason = "the job runs on, and may overwrite or remove its good checkpoints"
	r.warnAndNotify(record.WarningNaNLoss, summary+"; "+reason)
	incident := r.newUnstoredIncident(causeNaNLoss, summary, record.ActionNone, reason)
	incident.Step = loss.Step
	r.runOnIncident(incident)
}
