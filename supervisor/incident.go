package supervisor

import (
	"encoding/json"
	"fmt"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/incident"
	"stepwatch/supervisor/machine"
)

// This file has the effects of a stall, in their order: the warning, the incident's opening, the kill, the probe of
// the nodes, and the incident's closing.

func (r *run) warnOfStall(warning machine.Warn) {
	stall := record.Redacted(r.incidents.Warning(warning.Detection))
	headline := "warning: " + report.Headline(stall)
	switch {
	case warning.Left > 0:
		headline += "; acting in " + report.Duration(warning.Left) + " unless the job moves"
	case stall.WaitsForUser:
		headline += "; waiting"
	}
	r.log.printBlock(headline, report.Incident(stall, ""))
	// A stall that will become an incident needs nobody yet. Under --observe, all stalls will but a wait for the user.
	if warning.Left == 0 && (!r.config.Machine.Observe || stall.WaitsForUser) {
		r.recordAndNotify(record.WarningStall, oneLineSummary(stall))
	} else {
		r.appendEvent(record.Event{Kind: record.Warned, Message: oneLineSummary(stall)})
	}
}

// warnOfBusyJob tells of a job that works for long without a step. It names no cause, since the job may be healthy.
func (r *run) warnOfBusyJob(warning machine.WarnBusy) {
	busy := record.Redacted(report.BusyWarning{
		Incident:    r.incidents.Warning(warning.Detection),
		WorkingRank: r.incidents.WorkingRank(),
		BatchesGoBy: warning.BatchesGoBy,
		Left:        warning.Left,
	})
	r.log.printBlock("warning: "+busy.Headline(), busy.Details())
	r.recordAndNotify(record.WarningBusy, busy.Headline())
}

func oneLineSummary(i record.Incident) string {
	return fmt.Sprintf("%s: %s: %s", report.Headline(i), i.Cause, i.Summary)
}

// openIncident begins an incident with the last look, and shows the look's stacks before anything is killed.
func (r *run) openIncident(detection machine.Detection) {
	opened := r.incidents.Open(detection, time.Now())
	opened.Output = r.attempt.lastOutput()

	withoutProcesses := *opened // The processes of a large job take long to redact, and are not printed.
	withoutProcesses.Processes = nil
	shown := record.Redacted(withoutProcesses)
	r.appendEvent(record.Event{Kind: record.Stalled, Message: oneLineSummary(shown)})
	if len(shown.Groups) > 0 {
		r.log.printBlock("stacks, innermost call first", report.Groups(shown.Groups))
	}
}

// ensureIncident returns the open incident. It opens one for a crash or an unhealthy node.
func (r *run) ensureIncident() *record.Incident {
	wasOpen := r.incidents.IsOpen()
	current := r.incidents.Ensure(time.Now())
	if !wasOpen && r.attempt != nil {
		current.Output = r.attempt.lastOutput()
	}
	return current
}

// kill ends the attempt's processes, after --collect has run for the culprits and a healthy rank has saved. awaitEnd
// sends the answer.
func (r *run) kill(effect machine.Kill) {
	rescue := func(then func()) { then() }
	if effect.Rescue {
		rescue = r.rescueBeforeKill
	}
	if effect.Leftovers {
		a := r.attempt
		rescue(func() { a.kill(cluster.KillOptions{Leftovers: true}) })
		return
	}
	stall := *r.ensureIncident()
	r.inBackground(func(a *attempt) func() {
		var collected []record.Collected
		r.guardReporting("running the --collect command", func() { collected = r.collect(a, stall) })
		return func() {
			if !r.incidents.IsOpen() {
				return // The job has ended by itself meanwhile, and its incident is closed.
			}
			r.ensureIncident().Collected = collected
			dumpKernels := r.incidents.KernelMayHang()
			options := cluster.KillOptions{RunDir: r.record.Dir(), Cause: stall.Cause, DumpKernels: dumpKernels}
			rescue(func() { a.kill(options) })
		}
	})
}

func (a *attempt) kill(options cluster.KillOptions) {
	options.Stepped = a.progress.stepped()
	guard.Go("ending the job", func() { a.onNodes.Kill(options) })
}

// collect runs the user's --collect command. Each node's command gets the incident with that node's processes only.
func (r *run) collect(a *attempt, stall record.Incident) []record.Collected {
	if r.config.Cluster.Node.Collect == "" {
		return nil
	}
	stall = record.Redacted(stall)
	stdin := func(processes []stacks.Process) []byte {
		forNode := stall
		forNode.Processes = processes
		document, _ := json.Marshal(forNode)
		return document
	}
	return a.onNodes.Collect(a.ctx, stall.Cause, incident.ProcessesToCollect(stall), stdin)
}

// probeNodes checks the health of all nodes, and answers the machine with Probed.
func (r *run) probeNodes(cause diagnose.Cause) {
	stepped := r.attempt.progress.stepped()
	r.inBackground(func(a *attempt) func() {
		var health host.Report
		r.guardReporting("checking the nodes", func() { health = a.onNodes.Probe(cause, stepped) })
		return func() {
			event := machine.Probed{ForAttempt: a.forAttempt(), Fault: health.Fault()}
			r.guardReporting("reporting an incident", func() {
				r.ensureIncident()
				event.Fault = r.incidents.AddHealth(health, time.Now())
			})
			r.handleInput(evidence.Input{Event: event, Health: &health})
		}
	})
}

// closeIncident stores and prints the incident with the machine's decision, and begins a cordon if that is the
// decision. A restart is the machine's next Launch.
func (r *run) closeIncident(effect machine.CloseIncident) {
	open := r.ensureIncident()
	if r.attempt != nil {
		open.Rescue = r.attempt.rescue
		open.HalfWritten = pathsOf(r.attempt.halfWritten)
		r.attempt.halfWritten = nil
	}
	closed := record.Redacted(r.incidents.Close(effect, time.Now()))
	r.saveBudget()
	if effect.Decision.Cold {
		r.nodes.StartNextCold()
	}
	r.status.incidentCounts[string(closed.Cause)]++
	r.lastIncident = new(closed)
	r.lastIncident.Processes = nil
	r.runOnIncident(closed)
	if closed.IsObservedStall() { // The job stays hung until a person acts.
		r.runOnWarning(record.WarningStall, oneLineSummary(closed))
	}

	encodeEvidence := encoderOf(r.recorder.Take(), evidence.OutcomeOf(closed))
	r.guardReporting("saving an incident", func() {
		r.record.SaveIncident(closed, report.Stacks(closed), encodeEvidence)
	})
	r.appendEvent(record.Event{Kind: record.Decided, Message: fmt.Sprintf("%s: %s", closed.Action, closed.Reason)})
	r.guardReporting("reporting an incident", func() {
		r.log.printBlock(report.Headline(closed), report.Incident(closed, r.record.Dir()))
	})
	if effect.Decision.Action == restart.Cordon {
		r.followUps.Go(func() {
			r.guardReporting("cordoning a node", func() { r.cordonNodes(closed, !effect.Continues) })
		})
	}
}
