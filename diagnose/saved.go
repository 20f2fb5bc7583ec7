package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/internal/optional"
	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file explains a job from the files that it has left, whether or not it ran under stepwatch. savedstall.go,
// savedrecordings.go, savedexits.go and savedkernel.go have the rules for stacks, flight recorders, exits and the
// kernel's log.

// Saved is what the files of one job hold. Any field may be empty, and the files of any rank may be missing.
type Saved struct {
	// Errors are those that the job has not outlived. LoggedRanks is as in Sample.
	Errors      []ErrorLine
	LoggedRanks []int
	LastStep    optional.Value[int64]
	// ToolStacks are the processes whose stacks a tool has shown. TracebackStacks are those whose stacks are known only
	// from the tracebacks of exceptions. Each has one process for each rank, and then the ranks' children.
	ToolStacks      []stacks.Process
	TracebackStacks []stacks.Process
	// RanksAreGuessed means that some of those processes have their ranks only from their order.
	RanksAreGuessed bool
	// Recordings has the flight recorder of each rank, by rank.
	Recordings map[int]Recording
	// KernelFindings are those of the kernel's log, and OOMKill is its last kill for lack of memory.
	KernelFindings []KernelFinding
	OOMKill        string
}

// savedJob holds the files of a job. Its explain methods return a Diagnosis without a Cause if they do not apply.
type savedJob struct {
	Saved
	rules *Rules
	// sample has the logs in the form that the rules for a live exit take.
	sample Sample
	// crash is what those rules make of the logs.
	crash Diagnosis
}

// ExplainSaved explains a job from its files.
func (r *Rules) ExplainSaved(saved Saved) Diagnosis {
	j := &savedJob{Saved: saved, rules: r}
	j.sample = Sample{Errors: saved.Errors, LoggedRanks: saved.LoggedRanks, OOMKill: saved.OOMKill}
	if line, found := j.firstLine(launcher.ReportsOOMKill); found && saved.OOMKill == "" {
		j.sample.OOMKill = "Slurm reports a kill for lack of memory: " + line.Text
	}
	j.crash = r.Crash(j.sample, "")

	var d Diagnosis
	for _, rule := range []func() Diagnosis{
		j.explainNodeFailure,
		j.explainFatalError,
		j.explainByStacksOrRecordings,
		j.explainOOMKill,
		j.explainTimeout,
		j.explainCancelWithReason,
		j.explainAnyError,
		j.explainInterruptedRanks,
		j.explainDeath,
		j.explainVictims,
		j.explainCancel,
		j.explainByTracebacks,
		j.explainByKernelLog,
		j.explainNoFailure,
	} {
		d = rule()
		if d.Cause != "" {
			break
		}
	}
	d = j.withKernelFindings(j.withOwnDiagnosis(d))
	switch {
	case d.NoRetryReason != "" && d.Error != "":
		d.Notes = append(d.Notes, "a restart cannot help: "+d.NoRetryReason)
	case d.Cause != OOM && killedWords.Matches(d.Summary):
		d.Notes = append(d.Notes,
			"SIGKILL most often comes from the kernel's out-of-memory killer; check dmesg or sacct")
	case d.ServiceOutage:
		d.Notes = append(d.Notes, "this error is usually temporary, so stepwatch would wait and restart the job")
	}
	return d
}

func (j *savedJob) firstLine(test func(text string) bool) (ErrorLine, bool) {
	i := slices.IndexFunc(j.Errors, func(line ErrorLine) bool { return test(line.Text) })
	if i < 0 {
		return ErrorLine{}, false
	}
	return j.Errors[i], true
}

// explainFatalError applies if a rank has failed by itself. If other ranks have then hung, they are its victims.
func (j *savedJob) explainFatalError() Diagnosis {
	line, printed := j.firstLine(func(text string) bool { return text == j.crash.Error })
	if !printed || j.crash.TimedOut != nil || !line.isFatal() && j.crash.Cause != GPUFault {
		return Diagnosis{}
	}
	// What a job prints as it is torn down is not why it has ended.
	cancel := slices.IndexFunc(j.Errors, func(line ErrorLine) bool {
		reason, _ := launcher.ParseCancel(line.Text)
		return reason != ""
	})
	if cancel >= 0 && cancel < slices.Index(j.Errors, line) {
		return Diagnosis{}
	}
	d := j.crash
	if silent := j.silentRanks(); len(d.Culprits) == 0 && len(silent) == 1 {
		d.Culprits = silent
		const note = "the error names no rank; %s is the only rank that has not reported a lost connection or a timeout"
		d.Notes = append(d.Notes, fmt.Sprintf(note, FormatRanks(silent)))
	}
	return d
}

// trainingProcess matches the names that the kernel has for the processes of a training.
var trainingProcess = lazy.Compile(`\((?:python|pt_|ray:|torch|VLLM|sglang)`)

// explainOOMKill applies if Slurm reports a kill, or if the kernel's victim may have been a part of the job.
func (j *savedJob) explainOOMKill() Diagnosis {
	_, wasKilled := j.firstLine(killedWords.Matches)
	hasJobLog := len(j.Errors) > 0 || j.LastStep.Set
	killedAnotherJob := j.OOMKill != "" && hasJobLog && !wasKilled && !trainingProcess.Matches(j.OOMKill)
	switch {
	case j.sample.OOMKill == "" || killedAnotherJob:
		return Diagnosis{}
	case j.crash.Cause == OOM:
		return j.crash
	}
	d := Diagnosis{Cause: OOM, Summary: j.sample.OOMKill}
	for _, line := range j.Errors {
		// In a log with ranks of its own, a task may be a launcher of several.
		task, _, found := launcher.ParseTaskExit(line.Text)
		if found && launcher.ReportsOOMKill(line.Text) && len(j.LoggedRanks) == 0 {
			d.Culprits = sortedSet(filter(append(d.Culprits, task), isRankNumber))
		}
	}
	if timeout := j.explainTimeout(); timeout.Cause != "" {
		if len(timeout.Culprits) > 0 {
			d.Culprits = timeout.Culprits
		}
		d.Notes = []string{timeout.asSymptomNote()}
	}
	return d
}

func (j *savedJob) explainTimeout() Diagnosis {
	if j.crash.TimedOut == nil {
		return Diagnosis{}
	}
	d := j.crash.TimedOut.explain()
	d.TimedOut = j.crash.TimedOut
	d.Notes = append(d.Notes, "the timeout was reported as "+d.TimedOut.Error)
	return d
}

func (j *savedJob) explainAnyError() Diagnosis {
	if j.crash.Error == "" {
		return Diagnosis{}
	}
	d := j.crash
	if !slices.ContainsFunc(j.Errors, func(line ErrorLine) bool { return line.Kind == joblog.Exit || line.isFatal() }) {
		d.Notes = append(d.Notes, "this is the last error, but nothing shows that it has ended the job")
	}
	return d
}

func (j *savedJob) explainNoFailure() Diagnosis {
	if line, found := j.firstLine(j.rules.isSecondary); found {
		summary := "a process failed, but its own error is not in these files: " + line.Text
		return Diagnosis{Cause: Crash, Summary: summary, Error: line.Text}
	}
	summary := "the log shows no failure" + j.describeLastStep()
	return Diagnosis{Cause: Unknown, Summary: summary, Notes: []string{takeStacks}}
}

// leadingRanks captures the ranks with which a summary begins, after the name of a node.
var leadingRanks = lazy.Compile(`^(?:\S+: )?ranks? ([\d,-]+) `)

// withOwnDiagnosis prefers the last diagnosis that stepwatch itself has printed, since that diagnosis was made of the
// live job.
func (j *savedJob) withOwnDiagnosis(d Diagnosis) Diagnosis {
	for _, line := range slices.Backward(j.Errors) {
		if line.isFatal() && !j.rules.isSecondary(line.Text) {
			break // A later attempt has failed by itself.
		}
		if line.Kind != joblog.OwnDiagnosis {
			continue
		}
		cause, summary, _ := strings.Cut(line.Text, ": ")
		own := Diagnosis{Cause: Cause(cause), Summary: summary, Groups: d.Groups}
		match := leadingRanks().FindStringSubmatch(summary)
		switch {
		case strings.Contains(summary, "no single culprit"):
		case d.Cause == own.Cause && len(d.Culprits) > 0:
			own.Culprits = d.Culprits
		case match != nil:
			own.Culprits = launcher.ParseRankList(match[1])
		}
		if d.Cause == own.Cause {
			own.Error = d.Error
			own.NoRetryReason = d.NoRetryReason
		}
		return own
	}
	return d
}
