package supervisor

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// This file runs the follow-ups of an incident, which a restart does not wait for: the user's commands, and cordons.

// These causes belong to no diagnosis. They only reach the user's --on-incident command.
const (
	causeNaNLoss   diagnose.Cause = "nan-loss"
	causeTimeLimit diagnose.Cause = "time-limit"
)

// runUserCommand runs the command that the user has given with a flag, and warns if the command fails. It runs off the
// loop.
func (r *run) runUserCommand(flag, command string, closed record.Incident) {
	if command == "" {
		return
	}
	r.guardReporting("running the "+flag+" command", func() {
		timeout := r.config.Cluster.Node.ProbeTimeout
		err := node.RunIncidentCommand(r.followUpsCtx, timeout, command, closed, r.record.Dir())
		if err != nil {
			r.postWarning(fmt.Sprintf("warning: the %s command %v", flag, err))
		}
	})
}

// newUnstoredIncident describes to the --on-incident command something that is neither a stall nor a crash.
func (r *run) newUnstoredIncident(
	cause diagnose.Cause, summary string, action record.Action, reason string,
) record.Incident {
	incident := record.NewIncident(time.Now(), diagnose.Diagnosis{Cause: cause, Summary: summary}, nil)
	incident.Attempt = r.attemptCount
	incident.Host = r.host
	incident.Action = action
	incident.Reason = reason
	return record.Redacted(incident)
}

// runOnIncident starts the --on-incident command.
func (r *run) runOnIncident(incident record.Incident) {
	r.followUps.Go(func() { r.runUserCommand("--on-incident", r.config.OnIncident, incident) })
}

// awaitFollowUps takes the loop's place at the end of a run, until the cordons and the user's commands are done.
// SIGTERM and SIGINT cut those short.
func (r *run) awaitFollowUps() {
	defer r.cancelFollowUps()
	done := false
	go func() {
		r.followUps.Wait()
		r.post(func() { done = true }) // This goes through the inbox, behind all that the follow-ups have posted.
	}()
	for !done {
		select {
		case posted := <-r.inbox:
			r.guardReporting("ending the run", posted)
		case sig := <-r.signals:
			if sig == unix.SIGTERM || sig == unix.SIGINT {
				r.cancelled = true
				r.cancelFollowUps()
			}
		}
	}
}
