package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/joblog"
	"stepwatch/launcher"
)

// This file explains a saved log that has no error of the job's own: by what Slurm, the launcher and the victims say.

func (j *savedJob) explainNodeFailure() Diagnosis {
	var d Diagnosis
	for _, line := range j.Errors {
		node, failed := launcher.ParseNodeFailure(line.Text)
		if failed && d.Node == "" {
			summary := "Slurm reports the failure of " + cmp.Or(node, "a node")
			d = Diagnosis{Cause: NodeLost, Node: node, Summary: summary}
		}
	}
	return d
}

// explainCancelWithReason applies if Slurm has ended the job for a reason of its own, such as the time limit.
func (j *savedJob) explainCancelWithReason() Diagnosis {
	for _, line := range j.Errors {
		if reason, _ := launcher.ParseCancel(line.Text); reason != "" {
			return j.cancelled("Slurm ended the job due to " + reason)
		}
	}
	return Diagnosis{}
}

// explainCancel applies if the job was told to end. This rule is tried late, since Slurm also cancels a step after a
// failure.
func (j *savedJob) explainCancel() Diagnosis {
	for _, line := range j.Errors {
		if _, found := launcher.ParseCancel(line.Text); found {
			return j.cancelled("the job was cancelled, as by scancel")
		}
	}
	if line, found := j.firstLine(launcher.ReportsOwnSignal); found {
		return j.cancelled("the launcher was told to end: " + line.Text)
	}
	return Diagnosis{}
}

func (j *savedJob) cancelled(summary string) Diagnosis {
	return Diagnosis{Cause: Cancelled, Summary: summary + j.describeLastStep(), Notes: []string{takeStacks}}
}

const takeStacks = "a job that hangs prints nothing; " +
	"to see why it hangs, run stepwatch dump --job ID or stepwatch dump --pid PID while it does"

func (j *savedJob) describeLastStep() string {
	if !j.LastStep.Set {
		return ""
	}
	return fmt.Sprintf("; its last step is %d", j.LastStep.Value)
}

// explainDeath applies if a process has ended without an error, and not only because it was told to.
func (j *savedJob) explainDeath() Diagnosis {
	_, hasVictims := j.firstVictim()
	wasCancelled := j.explainCancel().Cause != ""
	first, failed := j.rules.firstFailure(nil, j.Errors)
	if failed && (first.diedWithoutWarning() || !hasVictims) && !wasCancelled {
		return j.crash
	}
	for _, line := range j.Errors {
		_, isCancel := launcher.ParseCancel(line.Text)
		if line.Kind != joblog.Exit || isCancel || exitByLauncher.Matches(line.Text) {
			continue
		}
		mayFollowFromCancel := wasCancelled && !strings.Contains(line.Text, "Segmentation")
		mayBeVictim := hasVictims && !exitByFatalSignal.Matches(line.Text)
		if mayFollowFromCancel || mayBeVictim {
			continue
		}
		d := Diagnosis{Cause: RankDied, Summary: "a process ended without an error message: " + line.Text}
		if exits := exitsReportedByLauncher([]ErrorLine{line}); len(exits) > 0 {
			d.Summary = "a rank died with " + exits[0].Status + ", without an error message"
		}
		// A task is a rank unless it is a launcher, and a launcher would have reported the exit itself.
		if task, status, found := launcher.ParseTaskExit(line.Text); found && task != launcher.NoRank {
			d.Culprits = []int{task}
			d.Summary = fmt.Sprintf("task %d of srun ended without an error message: %s", task, status)
		}
		return d
	}
	return Diagnosis{}
}

var (
	killedWords = lazy.Compile(`SIGKILL|Killed`)
	// exitByLauncher matches the report of a process that its launcher has ended. exitByFatalSignal matches the report
	// of a process that has died of SIGKILL or of a fault.
	exitByLauncher    = lazy.Compile(`Terminated$|exitcode *: -15\b`)
	exitByFatalSignal = lazy.Compile(`Killed|Segmentation fault|Bus error|Illegal instruction|` +
		`SIG(?:KILL|SEGV|BUS)|code =? ?-(?:9|11|7)\b`)
)

// firstVictim finds the first error that follows from the failure of another rank.
func (j *savedJob) firstVictim() (ErrorLine, bool) {
	return j.firstLine(func(text string) bool {
		rule := j.rules.errorRuleFor(text)
		return rule.secondary && !rule.fromLauncher && !isInterrupt(text)
	})
}

func isInterrupt(text string) bool { return strings.HasPrefix(text, joblog.Interrupt) }

// lostJAXTask captures the process that JAX's coordination service has given up.
var lostJAXTask = lazy.Compile(`task:(\d{1,7}) heartbeat timeout|stopped sending heartbeats\): \S*task:(\d{1,7})`)

// explainVictims applies if the logs show only ranks that have lost their connection to another.
func (j *savedJob) explainVictims() Diagnosis {
	line, found := j.firstVictim()
	if !found || j.explainCancel().Cause != "" && !line.isFatal() {
		return Diagnosis{}
	}
	if match := lostJAXTask().FindStringSubmatch(line.Text); match != nil {
		culprits := []int{int(wholeNumber(match[1] + match[2]))} // Only one of the groups has matched.
		summary := FormatRanks(culprits) + " stopped sending heartbeats to JAX's coordinator"
		return Diagnosis{Cause: RankDied, Culprits: culprits, Summary: summary, Error: line.Text}
	}
	victim := "a rank"
	if line.Rank != launcher.NoRank {
		victim = FormatRanks([]int{line.Rank})
	}
	// Python's own sockets and pipes lead to workers and services more often than to ranks.
	if strings.HasPrefix(line.Text, "ConnectionResetError") || strings.HasPrefix(line.Text, "BrokenPipeError") {
		summary := victim + " failed with " + line.Text + RankExit{ErrorLocation: line.Location}.describeOrigin()
		culprits := filter([]int{line.Rank}, isRankNumber)
		return Diagnosis{Cause: Crash, Culprits: culprits, Summary: summary, Error: line.Text}
	}
	d := Diagnosis{
		Cause:   RankDied,
		Summary: victim + " lost its connection to a rank whose own failure is not in these files: " + line.Text,
		Error:   line.Text,
		Notes:   []string{"add the logs of the other nodes, and the kernel's log (dmesg) if you may read it"},
	}
	if silent := j.silentRanks(); len(silent) > 0 {
		d.Notes = append(d.Notes, RanksWithVerb(silent, "has", "have")+" printed no error, and may have died first")
	}
	return d
}

// silentRanks returns the ranks that have printed no error, while other ranks have printed a secondary one. It returns
// nil if the ranks without an error are the majority.
func (j *savedJob) silentRanks() []int {
	var victims []int
	for _, line := range j.Errors {
		if line.Rank != launcher.NoRank && line.Kind != joblog.Exit && j.rules.isSecondary(line.Text) {
			victims = append(victims, line.Rank)
		}
	}
	isVictim := setOf(victims)
	known := withGapsFilled(slices.Concat(victims, j.LoggedRanks))
	silent := filter(known, func(rank int) bool { return !isVictim[rank] })
	if len(silent) > len(isVictim) {
		return nil
	}
	return silent
}
