package supervisor

// This file gives the warnings that call for a person, and passes them to the --on-warning command.

import (
	"context"
	"errors"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// warningRepeatPause is the least time between two calls of the --on-warning command for the same kind of warning.
const warningRepeatPause = time.Hour

// warnAndNotify prints, records and passes on a warning. The message begins in lower case, and without the word
// "warning".
func (r *run) warnAndNotify(kind record.WarningKind, message string) {
	r.log.warn("warning: " + message)
	r.recordAndNotify(kind, message)
}

// recordAndNotify is warnAndNotify for a warning that the caller has printed.
func (r *run) recordAndNotify(kind record.WarningKind, message string) {
	r.appendEvent(record.Event{Kind: record.Warned, Warning: kind, Message: "warning: " + message})
	r.runOnWarning(kind, message)
}

// handleNodeWarning takes a warning from the leader's own node, on any goroutine.
func (r *run) handleNodeWarning(err error) {
	if warning, isOfHealth := errors.AsType[node.HealthWarning](err); isOfHealth {
		r.postWithoutWaiting(func() { r.warnAndNotify(record.WarningNodeHealth, warning.Summary()) })
	} else {
		r.postWarning(err.Error())
	}
}

// handleNodeWarning takes a warning from an agent's node. The leader does not hear of such a warning, so the agent runs
// the --on-warning command itself, once in a run.
func (a *agentRun) handleNodeWarning(err error) {
	a.warn(err.Error())
	warning, isOfHealth := errors.AsType[node.HealthWarning](err)
	if !isOfHealth || a.hasRunOnWarning.Swap(true) {
		return
	}
	document := newWarning(a.config, record.WarningNodeHealth, warning.Summary())
	n := warningNotification(a.config.Commands.OnWarning, document)
	guard.Go("running the --on-warning command", func() {
		if failure := n.send(context.Background(), a.config.Cluster.Node.ProbeTimeout, "", a.log); failure != "" {
			a.warn(failure)
		}
	})
}

// runOnWarning starts the --on-warning command, unless the user has lately had a warning of this kind.
func (r *run) runOnWarning(kind record.WarningKind, summary string) {
	now := time.Now()
	if now.Sub(r.warningSentAt[kind]) < warningRepeatPause {
		return
	}
	r.warningSentAt[kind] = now
	warning := newWarning(r.config, kind, summary)
	warning.Attempt = r.attemptCount
	warning.Dir = r.record.Dir()
	if r.attempt != nil {
		warning.Step = r.attempt.progress.step
	}
	r.notifyInBackground(warningNotification(r.config.Commands.OnWarning, warning))
}

func newWarning(config Config, kind record.WarningKind, summary string) record.Warning {
	return record.Warning{
		Format:  record.Format,
		Time:    time.Now(),
		Kind:    kind,
		Summary: summary,
		Host:    config.Cluster.Node.Name,
		Slurm:   currentSlurmJob(),
	}
}

func warningNotification(shell string, warning record.Warning) notification {
	warning = record.Redacted(warning)
	return notification{
		event:     "warning",
		shell:     shell,
		document:  warning,
		variables: map[string]any{"STEPWATCH_WARNING": warning.Kind},
		node:      warning.Host,
		attempt:   warning.Attempt,
		summary:   warning.Summary,
	}
}
