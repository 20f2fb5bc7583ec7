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
		UsageText: "stepwatch restart [RUN]",
		Description: runArgumentHelp + " The default is your latest run.\n" +
			"The job must run under stepwatch.\n" +
			"A Slurm job keeps its nodes, and can be restarted from the login node.\n" +
			"This command returns once the job's stepwatch has the request. " +
			"The restart does not count against --max-restarts.",
		Flags:  []cli.Flag{nodeTimeoutFlag(), hiddenFlag(control.RelayFlag)},
		Before: atMostArguments(1),
		Action: restartRun,
	}
}

func restartRun(c *cli.Context) error {
	if c.IsSet(control.RelayFlag) {
		return control.ServeRelay(c.Context, c.String(control.RelayFlag))
	}
	if c.NArg() == 1 && c.Args().First() == "" { // An unset variable must not restart whichever run is the latest.
		return usageError(c.Command, errors.New("the name of the run is empty"))
	}
	run, err := record.Read(c.Args().First())
	if errors.Is(err, record.ErrNoRunOfJob) {
		return fmt.Errorf("cannot restart the job: %w; only a job that runs under stepwatch can be restarted", err)
	}
	if err != nil {
		return err
	}
	_, err = sendToRun(c, run, control.Restart)
	if err == nil && c.NArg() == 0 {
		printError(fmt.Sprintf("restarting your latest run, %s in %s", report.Quote(run.Command...), run.Dir))
	}
	return err
}
