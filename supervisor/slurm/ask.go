package slurm

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"
)

// maxStepsAtOnce bounds the steps that one round adds to a job. Each step is work for Slurm's controller, and a line in
// the job's accounting.
const maxStepsAtOnce = 16

// Question is what Ask asks of every node.
type Question struct {
	// Command is the stepwatch subcommand to run on each node. Flag is its hidden flag, whose value is passed to Serve.
	Command, Flag string
	// Request is what Serve gives to its handler.
	Request any
	// Timeout is how long one step may take.
	Timeout time.Duration
}

// Answer is one node's reply, or the reason why that node has given none.
type Answer[Reply any] struct {
	Node  string
	Reply Reply
	Err   error
}

// Ask puts a question to all nodes of a job, and returns an answer for each. If there are several nodes, a node may be
// asked more than once. When ctx ends, Ask ends its steps before it returns.
func Ask[Reply any](ctx context.Context, job Job, question Question) ([]Answer[Reply], error) {
	if err := checkInstalled("srun"); err != nil {
		return nil, err
	}
	binary, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("cannot find the path of stepwatch: %w", err)
	}

	byPart := make([][]taskResult, len(job.Parts))
	var parts sync.WaitGroup
	for i, part := range job.Parts {
		// A request holds nothing that JSON cannot encode.
		task, _ := json.Marshal(Task[any]{JobID: part.RawID, Timeout: question.Timeout, Request: question.Request})
		args := []string{question.Command, "--" + question.Flag, string(task)}
		template := srunCall{part: part, binary: binary, args: args, timeout: question.Timeout}
		parts.Go(func() { byPart[i] = runWithRetries(ctx, part.Nodes, template.run) })
	}
	parts.Wait()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	var answers []Answer[Reply]
	for _, result := range slices.Concat(byPart...) {
		reply, err := decodeReply[Reply](result)
		answers = append(answers, Answer[Reply]{Node: result.node, Reply: reply, Err: err})
	}
	return answers, nil
}

// stepRunner runs one step, and returns a result for each of its nodes.
type stepRunner func(ctx context.Context, nodes []string) []taskResult

// runWithRetries returns a result for each node, in the order of the nodes.
//
// One step is enough unless a node is faulty. srun then gives up the whole step, or the launch does not get past that
// node to the nodes behind it. The nodes without a result are therefore tried again in ever smaller groups.
func runWithRetries(ctx context.Context, nodes []string, runStep stepRunner) []taskResult {
	results := runStep(ctx, nodes)
	for unreached := unfinishedNodes(results); len(unreached) > 1 && ctx.Err() == nil; {
		groupSize := (len(unreached) + maxStepsAtOnce - 1) / maxStepsAtOnce
		var steps sync.WaitGroup
		for group := range slices.Chunk(unreached, groupSize) {
			steps.Go(func() {
				for _, result := range runStep(ctx, group) {
					results[slices.Index(nodes, result.node)] = result
				}
			})
		}
		steps.Wait()
		triedCount := len(unreached)
		unreached = unfinishedNodes(results)
		if groupSize == 1 || len(unreached) == triedCount { // Smaller groups would fare no better.
			break
		}
	}
	return results
}

func unfinishedNodes(results []taskResult) []string {
	var nodes []string
	for _, result := range results {
		if !result.finished {
			nodes = append(nodes, result.node)
		}
	}
	return nodes
}
