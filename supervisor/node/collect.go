package node

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync"

	"stepwatch/diagnose"
	"stepwatch/internal/envlist"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/probes/inspect"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// maxCollectedOutput bounds the bytes that are kept of the command's output for one rank.
const maxCollectedOutput = 1 << 20

// CollectRequest asks a node to run the --collect command for some of its processes.
type CollectRequest struct {
	Cause diagnose.Cause
	// Processes have only their PID and Rank.
	Processes []stacks.Process
	// Stdin is the incident as JSON, for the command's standard input.
	Stdin []byte
}

// Collect runs the --collect command once for each requested process that belongs to this attempt, all at the same
// time. The facts reach the command in variables and on its standard input, never in the command's text.
func (a *Attempt) Collect(ctx context.Context, request CollectRequest) []record.Collected {
	own := a.processes.list()
	var targets []stacks.Process
	for _, p := range request.Processes {
		if a.config.Collect != "" && indexOfPID(own, p.PID) >= 0 {
			targets = append(targets, p)
		}
	}
	ctx, cancel := proc.WithOptionalTimeout(ctx, a.config.ProbeTimeout)
	defer cancel()
	request.Stdin = record.RedactedIncidentJSON(request.Stdin) // This node may know secrets that the leader does not.

	results := make([]record.Collected, len(targets))
	var running sync.WaitGroup
	for i, target := range targets {
		results[i] = record.Collected{Rank: target.Rank, Problem: "stepwatch failed to run it"}
		running.Go(func() {
			guard.Run("running --collect", func() { results[i] = a.collectFor(ctx, target, request) })
		})
	}
	running.Wait()
	return record.Redacted(results)
}

// collectFor runs the --collect command for one process.
func (a *Attempt) collectFor(ctx context.Context, target stacks.Process, request CollectRequest) record.Collected {
	helper := proc.Helper{
		Shell: "exec 2>&1\n" + a.config.Collect,
		Stdin: bytes.NewReader(request.Stdin),
		Env: []string{
			fmt.Sprint("STEPWATCH_PID=", target.PID),
			fmt.Sprint("STEPWATCH_RANK=", target.Rank),
			fmt.Sprint("STEPWATCH_ATTEMPT=", a.number),
			fmt.Sprint("STEPWATCH_CAUSE=", request.Cause),
		},
	}
	environ := a.processes.inspector.Environments(ctx, []proc.Process{{PID: target.PID}})[0]
	if devices, set := envlist.Lookup(environ, inspect.SelectionVariable); set {
		helper.Env = withVariable(helper.Env, inspect.SelectionVariable, devices)
	}
	printed, err := helper.Run(ctx)
	kept := secret.Cut(string(printed), maxCollectedOutput)
	result := record.Collected{Rank: target.Rank, Output: strings.ToValidUTF8(kept, "?")}
	if err != nil && ctx.Err() != nil {
		result.Problem = "it did not finish within --probe-timeout"
	} else if err != nil {
		result.Problem = err.Error()
	}
	return result
}
