package supervisor

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// runHook runs a command of the user's for an incident, and warns if it fails. It is safe off the loop.
func (s *supervisor) runHook(ctx context.Context, flag, command string, incident record.Incident) {
	if command == "" {
		return
	}
	s.guardReport("running the "+flag+" command", func() {
		err := node.RunHook(ctx, s.config.Node.ProbeTimeout, command, incident, s.record.Dir())
		if err != nil {
			s.tell(fmt.Sprintf("warning: the %s command %v", flag, err))
		}
	})
}

// awaitHooks follows the loop, and meanwhile does what is posted. A signal to end cuts the hooks short.
func (s *supervisor) awaitHooks(hurry func()) {
	defer hurry()
	done := false
	go func() {
		s.hooks.Wait()
		s.post(func() { done = true })
	}()
	for !done {
		select {
		case f := <-s.inbox:
			s.guardReport("ending the run", f)
		case sig := <-s.signals:
			if sig == unix.SIGTERM || sig == unix.SIGINT {
				s.cancelled = true
				hurry()
			}
		}
	}
}
