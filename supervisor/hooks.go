package supervisor

import (
	"context"
	"fmt"

	"stepwatch/supervisor/node"
	"stepwatch/supervisor/record"
)

// runHook runs a command of the user's for an incident, and warns if it fails. It is safe off the loop.
func (s *supervisor) runHook(ctx context.Context, flag, command string, incident record.Incident) {
	if command == "" {
		return
	}
	if err := node.RunHook(ctx, s.config.Node.ProbeTimeout, command, incident, s.record.Dir()); err != nil {
		s.tell(fmt.Sprintf("warning: the %s command %v", flag, err))
	}
}
