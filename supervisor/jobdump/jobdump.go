// Package jobdump carries out "stepwatch dump --job" for a Slurm job that was started without stepwatch.
//
// Dump runs on the login node, and ServeNode (node.go) on each of the job's nodes. Package slurm carries the request
// and the replies between them, package node takes the samples, and package diagnose judges those samples.
package jobdump

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
	"stepwatch/record"
	"stepwatch/supervisor/slurm"
)

// NodeFlag is the hidden flag with which "stepwatch dump" calls ServeNode.
const NodeFlag = "sample-slurm-node"

// Options says what to dump, and how.
type Options struct {
	// Step limits the dump to one of the job's steps, unless it is empty.
	Step string
	// AllThreads keeps every thread of every process.
	AllThreads bool
	Rules      *diagnose.Rules
	// NodeTimeout is how long a node may take to answer.
	NodeTimeout time.Duration
}

// Result is a dump with the line that introduces it.
type Result struct {
	Headline string
	Incident record.Incident
}

// Dump gathers the stacks of all nodes of a job, and judges them together. It fails only if no node has anything to
// show.
func Dump(ctx context.Context, job slurm.Job, options Options) (Result, error) {
	answers, err := slurm.Ask[reply](ctx, job, slurm.Question{
		Command: "dump",
		Flag:    NodeFlag,
		Request: request{
			Step:       options.Step,
			AllThreads: options.AllThreads,
			UserRules:  options.Rules.UserRules(),
			NCCLNode:   job.Nodes()[0],
		},
		Timeout: options.NodeTimeout,
	})
	if err != nil {
		return Result{}, err
	}
	return judge(job, options, answers)
}

func judge(job slurm.Job, options Options, answers []slurm.Answer[reply]) (Result, error) {
	var reports []diagnose.SlurmStepReport
	var answered []string
	for _, answer := range answers {
		if answer.Err != nil {
			continue
		}
		answered = append(answered, answer.Node)
		secret.ForThisProcess().Learn(answer.Reply.Secrets...)
		for _, report := range answer.Reply.Reports {
			report.Node = answer.Node
			reports = append(reports, report)
		}
	}
	answered = slices.Compact(slices.Sorted(slices.Values(answered)))
	failures := describeFailures(answers)
	switch {
	case len(answered) == 0:
		return Result{}, errors.New(strings.Join(failures, "; "))
	case len(reports) == 0 && len(failures) == 0 && options.Step != "":
		const format = "it has no running step %s; squeue --steps --jobs %s lists its steps"
		return Result{}, fmt.Errorf(format, options.Step, job.ID)
	}

	judgement := options.Rules.JudgeUnsupervised(diagnose.UnsupervisedJob{
		ID:               job.ID,
		Reports:          reports,
		IsPartial:        len(failures) > 0,
		KeepAllProcesses: options.AllThreads,
	})
	incident := record.NewIncident(time.Now(), judgement.Diagnosis, judgement.Processes)
	incident.Host = cmp.Or(judgement.Diagnosis.Node, answered[0])
	if judgement.Work.Activity == diagnose.Working {
		incident.Work = judgement.Work.Reason
	}
	for _, failure := range failures {
		incident.Notes = append(incident.Notes, "missing from the dump: "+failure)
	}
	return Result{Headline: headline(job, answered, judgement.Work.Activity), Incident: incident}, nil
}

// describeFailures returns one text for each reason why nodes have not answered, as in "gpu01, gpu02: REASON".
func describeFailures(answers []slurm.Answer[reply]) []string {
	var reasons []string
	nodesByReason := map[string][]string{}
	for _, answer := range answers {
		if answer.Err == nil {
			continue
		}
		reason := answer.Err.Error()
		if nodesByReason[reason] == nil {
			reasons = append(reasons, reason)
		}
		nodesByReason[reason] = append(nodesByReason[reason], answer.Node)
	}
	const maxReasons = 8
	var texts []string
	for _, reason := range reasons[:min(len(reasons), maxReasons)] {
		texts = append(texts, diagnose.FormatNodes(nodesByReason[reason])+": "+reason)
	}
	if more := len(reasons) - maxReasons; more > 0 {
		texts = append(texts, fmt.Sprintf("further nodes, for %d other reasons", more))
	}
	return texts
}

func headline(job slurm.Job, answered []string, activity diagnose.Activity) string {
	nodes := diagnose.FormatNodes(answered)
	if all := len(job.Nodes()); len(answered) < all {
		nodes += fmt.Sprintf(" (%d of its %d nodes)", len(answered), all)
	}
	switch activity {
	case diagnose.Working:
		return fmt.Sprintf("job %s is working on %s:", job.ID, nodes)
	case diagnose.Idle:
		return fmt.Sprintf("job %s shows no sign of work on %s; if the job is stalled:", job.ID, nodes)
	case diagnose.Suspended:
		return fmt.Sprintf("job %s is stopped by a signal or a debugger on %s:", job.ID, nodes)
	default:
		return fmt.Sprintf("snapshot of job %s on %s; if the job is stalled:", job.ID, nodes)
	}
}
