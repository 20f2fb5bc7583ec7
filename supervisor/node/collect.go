package node

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/report"
	"stepwatch/supervisor/proc"
	"stepwatch/supervisor/record"
	"stepwatch/supervisor/secret"
)

const (
	// maxCollected bounds the ranks for which --collect runs, and maxCollectedOutput what is kept of each.
	maxCollected       = 8
	maxCollectedOutput = 1 << 20
)

// ToCollect returns the processes that --collect is for: each culprit, or one rank of each group if no
// culprit is alive.
func ToCollect(incident record.Incident) (chosen []stacks.Process) {
	choose := func(wanted func(rank int) bool) {
		for _, p := range incident.Processes {
			if p.Rank != probes.NoRank && p.State != "Z" && wanted(p.Rank) && len(chosen) < maxCollected {
				chosen = append(chosen, p)
			}
		}
	}
	if choose(func(rank int) bool { return slices.Contains(incident.Culprits, rank) }); len(chosen) == 0 {
		for _, g := range incident.Groups {
			choose(func(rank int) bool { return rank == g.Ranks[0] })
		}
	}
	return chosen
}

// Collect runs the user's command for those of the incident's processes that are ours. The facts reach
// it in variables and on its standard input, never in its text.
func (a *Attempt) Collect(ctx context.Context, incident record.Incident) []record.Collected {
	ours := a.processes(a.clients())
	chosen := slices.DeleteFunc(slices.Clone(incident.Processes), func(p stacks.Process) bool {
		return a.config.Collect == "" || !slices.ContainsFunc(ours, func(own proc.Process) bool { return own.PID == p.PID })
	})
	ctx, cancel := proc.Within(ctx, a.config.ProbeTimeout)
	defer cancel()
	facts, _ := json.Marshal(record.Redacted(incident)) // This node may know secrets that the leader does not.
	results := make([]record.Collected, len(chosen))
	var running sync.WaitGroup
	for i, p := range chosen {
		results[i] = record.Collected{Rank: p.Rank, Problem: "stepwatch failed to run it"}
		running.Go(func() {
			probes.Guard("running --collect", func() { results[i] = a.collectFor(ctx, p, incident.Cause, facts) })
		})
	}
	running.Wait()
	return record.Redacted(results)
}

// collectFor runs the user's command for one process. facts is the incident as JSON.
func (a *Attempt) collectFor(ctx context.Context, p stacks.Process, cause diagnose.Cause, facts []byte) record.Collected {
	helper := proc.Helper{Shell: "exec 2>&1\n" + a.config.Collect, Stdin: bytes.NewReader(facts), Env: []string{
		fmt.Sprint("STEPWATCH_PID=", p.PID), fmt.Sprint("STEPWATCH_RANK=", p.Rank),
		fmt.Sprint("STEPWATCH_ATTEMPT=", a.number), fmt.Sprint("STEPWATCH_CAUSE=", cause),
	}}
	environment := a.inspector.Environments(ctx, []proc.Process{{PID: p.PID}})[0]
	devices, set := variable(environment, "CUDA_VISIBLE_DEVICES")
	if set {
		helper.Env = append(helper.Env, "CUDA_VISIBLE_DEVICES="+devices)
	}
	output, err := helper.Run(ctx)
	kept := secret.Cut(string(output), maxCollectedOutput)
	result := record.Collected{Rank: p.Rank, Output: strings.ToValidUTF8(kept, "?")}
	if ctx.Err() != nil && err != nil {
		result.Problem = "it did not finish within --probe-timeout"
	} else if err != nil {
		result.Problem = err.Error()
	}
	return result
}

// RunHook runs a command of the user's for an incident that has been redacted. As with Collect, the facts reach it as data.
func RunHook(ctx context.Context, timeout time.Duration, command string, incident record.Incident, dir string) error {
	ctx, cancel := proc.Within(ctx, timeout)
	defer cancel()
	facts, _ := json.Marshal(incident)
	helper := proc.Helper{Shell: command, Stdin: bytes.NewReader(facts)}
	for name, value := range map[string]any{
		"NODE": incident.Host, "ATTEMPT": incident.Attempt, "CAUSE": incident.Cause, "SUMMARY": incident.Summary,
		"ACTION": incident.Action, "REASON": incident.Reason, "RUN_DIR": dir,
	} {
		helper.Env = append(helper.Env, "STEPWATCH_"+name+"="+report.OneLine(fmt.Sprint(value)))
	}
	switch _, err := helper.Run(ctx); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return errors.New("did not finish within --probe-timeout")
	default:
		return fmt.Errorf("ended with %w", err)
	}
}
