package cli

// This file has what dump and restart share: reaching a run's supervisor, on this node or through Slurm.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/proc"
	"stepwatch/record"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/slurm"
)

const defaultNodeTimeout = 45 * time.Second

// exitInterrupted is how a shell shows a command that Ctrl-C has ended.
const exitInterrupted = 128 + exitCode(syscall.SIGINT)

func nodeTimeoutFlag() cli.Flag {
	return &cli.StringFlag{
		Name: "node-timeout", DefaultText: "45s", Usage: "the `TIME` that a node may take to answer through Slurm",
	}
}

func readNodeTimeout(c *cli.Context) (time.Duration, error) {
	flags := flagReader{context: c}
	timeout := flags.durationOr("node-timeout", defaultNodeTimeout)
	if timeout == 0 {
		flags.reject("node-timeout", c.String("node-timeout"), errors.New("use a time above 0, such as 90s"))
	}
	return timeout, flags.err
}

// hiddenFlag declares a flag that only stepwatch itself gives, when it starts a task through Slurm.
func hiddenFlag(name string) cli.Flag { return &cli.StringFlag{Name: name, Hidden: true} }

// activeRunsOf returns the active runs of a Slurm job. There are several if the job's script, or its srun, has started
// stepwatches that stand alone.
func activeRunsOf(jobID string) []*record.Run {
	runs, _ := record.ListNamed([]string{jobID}, record.Brief)
	return slices.DeleteFunc(runs, func(run *record.Run) bool { return !run.IsActive() })
}

// sendToRun sends a command to a run's supervisor, wherever that supervisor runs.
func sendToRun(c *cli.Context, run *record.Run, command control.Command) (*record.Incident, error) {
	nodeTimeout, err := readNodeTimeout(c)
	if err != nil {
		return nil, err
	}
	incident, err := sendLocallyOrThroughSlurm(c.Context, run, command, nodeTimeout)
	if err != nil {
		return nil, fmt.Errorf("cannot %s the run in %s: %w", command, run.Dir, err)
	}
	return incident, nil
}

func sendLocallyOrThroughSlurm(
	ctx context.Context, run *record.Run, command control.Command, nodeTimeout time.Duration,
) (*record.Incident, error) {
	isHere := run.MachineID == proc.MachineID() || run.Host == cordon.NodeName()
	if isHere || run.Slurm == nil || run.ExitCode != nil {
		incident, err := control.Send(run, command)
		switch {
		case !errors.Is(err, control.ErrUnreachable):
			return incident, err
		case run.Slurm == nil && !isHere:
			return nil, fmt.Errorf("it was started on %s, outside Slurm; run this command on %[1]s", run.Host)
		case run.Slurm == nil || run.Slurm.RawID == os.Getenv("SLURM_JOB_ID"):
			return nil, err
		}
		// Slurm may give each job a /tmp of its own, which hides the socket even on the same node.
	}
	job, err := slurm.FindJob(ctx, run.Slurm.ID)
	if err != nil {
		return nil, fmt.Errorf("cannot reach its job %s: %w", run.Slurm.ID, err)
	}
	return untilInterrupted(ctx, func(ctx context.Context) (*record.Incident, error) {
		return control.Relay(ctx, job, run, command, nodeTimeout)
	})
}

// untilInterrupted runs work that adds steps to a Slurm job. Ctrl-C ends the work's context instead of this process, so
// that the steps are gone when the user gets the prompt back.
func untilInterrupted[T any](ctx context.Context, work func(context.Context) (T, error)) (T, error) {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	result, err := work(ctx)
	if ctx.Err() != nil {
		err = exitInterrupted
	}
	return result, err
}
