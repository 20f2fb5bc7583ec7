package supervisor

// This file runs the commands by which the user is told of an incident, a cordon, a warning and the end of a run.

import (
	"context"
	"fmt"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/node"
)

// UserCommands are the shell commands of --on-exit, --on-incident, --on-warning and --on-cordon. Each may be empty.
type UserCommands struct {
	OnExit, OnIncident, OnWarning, OnCordon string
}

// These causes belong to no diagnosis. They only reach the user's --on-incident command.
const (
	causeNaNLoss   diagnose.Cause = "nan-loss"
	causeTimeLimit diagnose.Cause = "time-limit"
)

// These bound how much of a command's output is shown.
const (
	maxShownLines     = 100
	maxShownLineBytes = 1000
)

// notification is what one of the user's commands is told.
type notification struct {
	// event is the name of the command's flag without "--on-".
	event string
	shell string
	// document goes to the command's standard input. variables adds to those that all commands get.
	document  any
	variables map[string]any
	// node, attempt and summary are the values of the variables that all commands get.
	node    string
	attempt int
	summary string
}

func incidentNotification(event, shell string, incident record.Incident) notification {
	return notification{
		event:    event,
		shell:    shell,
		document: incident,
		variables: map[string]any{
			"STEPWATCH_CAUSE":  incident.Cause,
			"STEPWATCH_ACTION": incident.Action,
			"STEPWATCH_REASON": incident.Reason,
		},
		node:    incident.Host,
		attempt: incident.Attempt,
		summary: incident.Summary,
	}
}

// send runs the command, and prints its output. It returns a warning if the command fails, or else "".
func (n notification) send(ctx context.Context, timeout time.Duration, runDir string, log *logger) (warning string) {
	if n.shell == "" {
		return ""
	}
	n.variables["STEPWATCH_EVENT"] = n.event
	n.variables["STEPWATCH_NODE"] = n.node
	n.variables["STEPWATCH_ATTEMPT"] = n.attempt
	n.variables["STEPWATCH_SUMMARY"] = n.summary
	n.variables["STEPWATCH_RUN_DIR"] = runDir
	command := node.UserCommand{Shell: n.shell, Timeout: timeout, Document: n.document, Variables: n.variables}
	output, err := command.Run(ctx)

	name := "the --on-" + n.event + " command"
	lines := lastLinesOf(output)
	// The warning of a failure quotes the last line, which is usually the error.
	if len(lines) > 1 || len(lines) == 1 && err == nil {
		log.printBlock(name+" has printed:", "  "+strings.Join(lines, "\n  "))
	}
	switch {
	case err == nil:
		return ""
	case len(lines) == 0:
		return fmt.Sprintf("warning: %s %v", name, err)
	}
	return fmt.Sprintf("warning: %s %v: %s", name, err, lines[len(lines)-1])
}

// lastLinesOf returns the end of a command's output, fit to print.
func lastLinesOf(output string) []string {
	if output == "" {
		return nil
	}
	var shown []string
	// The output is redacted before it is cut, since a private key spans several lines.
	lines := strings.Split(secret.Redact(output), "\n")
	if hidden := len(lines) - maxShownLines; hidden > 0 {
		shown = append(shown, fmt.Sprintf("(%d earlier lines are left out)", hidden))
		lines = lines[hidden:]
	}
	for _, line := range lines {
		shown = append(shown, report.OneLine(secret.Cut(strings.TrimSuffix(line, "\r"), maxShownLineBytes)))
	}
	return shown
}

// notify sends a notification, and calls warn if that fails. It runs off the loop.
func (r *run) notify(ctx context.Context, n notification, warn func(message string)) {
	r.guardReporting("running the --on-"+n.event+" command", func() {
		if warning := n.send(ctx, r.config.Cluster.Node.ProbeTimeout, r.record.Dir(), r.log); warning != "" {
			warn(warning)
		}
	})
}

// notifyInBackground sends a notification that the job does not wait for. The end of the run does wait.
func (r *run) notifyInBackground(n notification) {
	r.followUps.Go(func() { r.notify(r.followUpsCtx, n, r.postWarning) })
}

// runOnIncident starts the --on-incident command.
func (r *run) runOnIncident(incident record.Incident) {
	r.notifyInBackground(incidentNotification("incident", r.config.Commands.OnIncident, incident))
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
