package control

// This file carries a command from a login node to the supervisor's node, in a step of the run's Slurm job.

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"stepwatch/record"
	"stepwatch/supervisor/slurm"
)

// RelayFlag is the hidden flag with which "stepwatch dump" and "stepwatch restart" call ServeRelay.
const RelayFlag = "relay-from-slurm"

// relayRequest is what the task on the supervisor's node is asked.
type relayRequest struct {
	Socket  string
	Command Command
}

// Relay is Send for a run on another node of a Slurm job. That node has nodeTimeout to answer. The command is never
// repeated.
func Relay(
	ctx context.Context, job slurm.Job, run *record.Run, command Command, nodeTimeout time.Duration,
) (*record.Incident, error) {
	onSupervisorsNode, isInJob := job.OnlyOn(run.Host)
	if !isInJob {
		const format = "its stepwatch runs on %s, which is not a node of job %s; run this command on %[1]s"
		return nil, fmt.Errorf(format, run.Host, job.ID)
	}
	answers, err := slurm.Ask[json.RawMessage](ctx, onSupervisorsNode, slurm.Question{
		Command: string(command),
		Flag:    RelayFlag,
		Request: relayRequest{Socket: socketOf(run), Command: command},
		Timeout: nodeTimeout,
	})
	if err != nil {
		return nil, err
	}
	if err := answers[0].Err; err != nil {
		return nil, fmt.Errorf("%s: %w", run.Host, err)
	}
	var incident *record.Incident
	err = json.Unmarshal(answers[0].Reply, &incident)
	return incident, err
}

// ServeRelay is the main function of the task that Relay starts. argument is the value of RelayFlag. The incident
// travels as JSON, because gob would turn a pointer to step 0 into nil.
func ServeRelay(ctx context.Context, argument string) error {
	return slurm.Serve(ctx, argument, func(_ context.Context, task slurm.Task[relayRequest]) (json.RawMessage, error) {
		incident, err := sendTo(task.Request.Socket, task.Request.Command)
		if err != nil {
			return nil, err
		}
		return json.Marshal(incident)
	})
}
