package supervisor

import "golang.org/x/sys/unix"

// Follow-ups are the work after an incident or a warning that the job does not wait for: the user's commands, and
// cordons.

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
