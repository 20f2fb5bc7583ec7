package cli

import (
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/control"
)

func restartCommand() *cli.Command {
	return &cli.Command{
		Name:      "restart",
		Usage:     "take a running job's stacks, end its processes, and start its command again",
		UsageText: "stepwatch restart [RUN | --job ID]",
		Description: runArgumentHelp + " The default is your latest run.\n" +
			"The job must run under stepwatch.\n" +
			"A Slurm job keeps its nodes, and can be restarted from the login node.\n" +
			"This command returns once the job's stepwatch has the request. " +
			"The restart does not count against --max-restarts.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "job", Usage: "restart the Slurm job `ID`; the same as giving the id as RUN"},
			nodeTimeoutFlag(),
			hiddenFlag(control.RelayFlag),
		},
		Before: atMostArguments(1),
		Action: restartRun,
	}
}

func restartRun(c *cli.Context) error {
	if c.IsSet(control.RelayFlag) {
		return control.ServeRelay(c.Context, c.String(control.RelayFlag))
	}
	name := c.Args().First()
	switch {
	case isGiven(c, "job") && c.NArg() > 0:
		return usageError(c.Command, errors.New("--job takes one job id, and cannot be combined with a RUN"))
	case isGiven(c, "job"):
		name = c.String("job")
	}
	// An unset variable in a script must not restart whichever run is the latest.
	if name == "" && (c.NArg() > 0 || isGiven(c, "job")) {
		return usageError(c.Command, errors.New("the name of the run is empty"))
	}
	run, err := findRunToRestart(name)
	if err != nil {
		return err
	}
	_, err = sendToRun(c, run, control.Restart)
	if err == nil && name == "" {
		printError(fmt.Sprintf("restarting your latest run, %s in %s", report.Quote(run.Command...), run.Dir))
	}
	return err
}

func findRunToRestart(name string) (*record.Run, error) {
	run, err := record.Read(name)
	if errors.Is(err, record.ErrNoRunOfJob) {
		return nil, fmt.Errorf("cannot restart the job: %w; only a job that runs under stepwatch can be restarted", err)
	}
	if err != nil || run.Slurm == nil || !record.IsJobID(name) {
		return run, err
	}
	var paths []string
	for _, active := range activeRunsOf(run.Slurm.ID) {
		paths = append(paths, active.ShortPath)
	}
	if len(paths) > 1 {
		const format = "cannot tell what to restart, because job %s has %d active runs; name one of them: %s"
		return nil, fmt.Errorf(format, name, len(paths), report.Quote(paths...))
	}
	return run, nil
}
