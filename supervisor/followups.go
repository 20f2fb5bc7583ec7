package supervisor

import (
	"fmt"

	"golang.org/x/sys/unix"

	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// This file runs the follow-ups of an incident, which a restart does not wait for: the user's commands, and cordons.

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
