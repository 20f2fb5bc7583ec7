package node

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/record"
	"stepwatch/report"
)

// RunIncidentCommand runs a command of the user's, such as that of --on-incident, for an incident that has been
// redacted. The facts reach the command in variables and on its standard input, never in the command's text.
func RunIncidentCommand(
	ctx context.Context, timeout time.Duration, command string, incident record.Incident, dir string,
) error {
	ctx, cancel := proc.WithOptionalTimeout(ctx, timeout)
	defer cancel()
	incidentJSON, _ := json.Marshal(incident)
	variable := func(name string, value any) string { return name + "=" + report.OneLine(fmt.Sprint(value)) }
	helper := proc.Helper{
		Shell: command,
		Stdin: bytes.NewReader(incidentJSON),
		Env: []string{
			variable("STEPWATCH_NODE", incident.Host),
			variable("STEPWATCH_ATTEMPT", incident.Attempt),
			variable("STEPWATCH_CAUSE", incident.Cause),
			variable("STEPWATCH_SUMMARY", incident.Summary),
			variable("STEPWATCH_ACTION", incident.Action),
			variable("STEPWATCH_REASON", incident.Reason),
			variable("STEPWATCH_RUN_DIR", dir),
		},
	}
	_, err := helper.Run(ctx)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return errors.New("did not finish within --probe-timeout")
	}
	return fmt.Errorf("ended with %w", err)
}
