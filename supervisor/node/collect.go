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

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/report"
)

const (
	// maxCollectedOutput bounds what is kept of the output for one rank.
	maxCollectedOutput = 1 << 20
)

// CollectRequest asks a node to run the --collect command for some of its processes.
type CollectRequest struct {
	Cause diagnose.Cause
	// Processes have only their PID and Rank.
	Processes []stacks.Process
	// Stdin is the incident as JSON, for the command's standard input.
	Stdin []byte
}

// Collect runs the user's command for those of the incident's processes that are ours. The facts reach
// it in variables and on its standard input, never in its text.
func (a *Attempt) Collect(ctx context.Context, request CollectRequest) []record.Collected {
	ours := a.processes(a.clients())
	chosen := slices.DeleteFunc(slices.Clone(request.Processes), func(p stacks.Process) bool {
		return a.config.Collect == "" || !slices.ContainsFunc(ours, func(own proc.Process) bool { return own.PID == p.PID })
	})
	ctx, cancel := proc.Within(ctx, a.config.ProbeTimeout)
	defer cancel()
	facts := record.RedactedIncidentJSON(request.Stdin) // This node may know secrets that the leader does not.
	results := make([]record.Collected, len(chosen))
	var running sync.WaitGroup
	for i, p := range chosen {
		results[i] = record.Collected{Rank: p.Rank, Problem: "stepwatch failed to run it"}
		running.Go(func() {
			guard.Run("running --collect", func() { results[i] = a.collectFor(ctx, p, request.Cause, facts) })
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
