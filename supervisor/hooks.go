package supervisor

import (
	"fmt"

	"golang.org/x/sys/unix"

	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// runHook runs the command that the user has given with a flag, and warns if the command fails. It runs off the loop.
func (r *run) runHook(flag, command string, closed record.Incident) {
	if command == "" {
		return
	}
	r.guardReporting("running the "+flag+" command", func() {
		err := node.RunHook(r.hooksCtx, r.config.Cluster.Node.ProbeTimeout, command, closed, r.record.Dir())
		if err != nil {
			r.postWarning(fmt.Sprintf("warning: the %s command %v", flag, err))
		}
	})
}

// awaitHooks takes the loop's place at the end of a run, until the cordons and the user's commands are done. SIGTERM
// and SIGINT cut those short.
func (r *run) awaitHooks() {
	defer r.cancelHooks()
	done := false
	go func() {
		r.hooks.Wait()
		r.post(func() { done = true }) // This goes through the inbox, behind all that the hooks have posted.
	}()
	for !done {
		select {
		case posted := <-r.inbox:
			r.guardReporting("ending the run", posted)
		case sig := <-r.signals:
			if sig == unix.SIGTERM || sig == unix.SIGINT {
				r.cancelled = true
				r.cancelHooks()
			}
		}
	}
}
