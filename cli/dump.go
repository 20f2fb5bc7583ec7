package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/jobdump"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/slurm"
)

func dumpCommand() *cli.Command {
	return &cli.Command{
		Name:      "dump",
		Usage:     "show a running job's stacks and diagnosis, and leave the job running",
		UsageText: "stepwatch dump [--json] [--all] [RUN | --job ID | --pid PID...]",
		Description: runArgumentHelp + " The default is your latest run.\n" +
			"A Slurm job can be dumped from the login node, even if it was started without stepwatch.",
		Flags: []cli.Flag{
			&cli.StringFlag{
				Name:  "job",
				Usage: "dump all nodes of the Slurm job `ID`, such as 5 or 5_7, or of one step, such as 5.0",
			},
			&cli.StringSliceFlag{
				Name:  "pid",
				Usage: "dump the process `PID` on this node and its descendants, however they were started",
			},
			commandSwitch("all", "show every thread of every process"),
			jsonFlag(),
			rulesFlag(""),
			configFlag(""),
			nodeTimeoutFlag(),
			hiddenFlag(control.RelayFlag),
			hiddenFlag(jobdump.NodeFlag),
		},
		Action: dump,
	}
}

func dump(c *cli.Context) error {
	switch {
	case c.IsSet(control.RelayFlag):
		return control.ServeRelay(c.Context, c.String(control.RelayFlag))
	case c.IsSet(jobdump.NodeFlag):
		return jobdump.ServeNode(c.Context, c.String(jobdump.NodeFlag))
	case c.IsSet("job") && (c.IsSet("pid") || c.NArg() > 0):
		return usageError(c.Command, errors.New("--job takes one job id, and cannot be combined with --pid or a RUN"))
	case c.IsSet("job"):
		return dumpJob(c, c.String("job"))
	case c.IsSet("pid"):
		return dumpProcesses(c)
	}
	if err := atMostArguments(1)(c); err != nil {
		return err
	}
	name := c.Args().First()
	run, err := record.Read(name)
	_, _, isJobID := slurm.ParseID(name)
	if isJobID && (err != nil || run.Slurm != nil && (run.ExitCode != nil || len(activeRunsOf(run.Slurm.ID)) > 1)) {
		// No single run stands for the job, which may even be running without stepwatch.
		return dumpJob(c, name)
	}
	if err != nil {
		return err
	}
	return dumpRun(c, run)
}

func showSnapshot(c *cli.Context, incident record.Incident) error {
	return showIncident(c, incident, report.SnapshotHeadline(incident))
}

// dumpRun asks a run's supervisor, which can read more of the job than any other process can.
func dumpRun(c *cli.Context, run *record.Run) error {
	incident, err := sendToRun(c, run, control.Dump)
	if err != nil {
		return err
	}
	return showSnapshot(c, *incident)
}

// dumpJob dumps a Slurm job, through the job's stepwatch if there is one that answers.
func dumpJob(c *cli.Context, text string) error {
	id, step, isID := slurm.ParseID(text)
	if !isID {
		return fmt.Errorf("bad value %q for --job: use a job id as squeue shows it, such as 5 or 5_7", text)
	}
	options, err := readJobOptions(c, step)
	if err != nil {
		return err
	}
	job, err := slurm.FindJob(c.Context, id)
	if err != nil {
		return fmt.Errorf("cannot dump job %s: %w", id, err)
	}
	run, err := record.ReadJob(job.ID)
	if err == nil && run.ExitCode == nil && step == "" && len(activeRunsOf(job.ID)) <= 1 {
		incident, err := sendToRun(c, run, control.Dump)
		if err == nil {
			return showSnapshot(c, *incident)
		}
		if errors.Is(err, exitInterrupted) {
			return err
		}
		printError(fmt.Sprintf("warning: %v; reading the job's processes directly instead", err))
	}

	result, err := untilInterrupted(c.Context, func(ctx context.Context) (jobdump.Result, error) {
		return jobdump.Dump(ctx, job, options)
	})
	if err != nil {
		return fmt.Errorf("cannot dump job %s: %w", job.ID, err)
	}
	return showIncident(c, result.Incident, report.Plain(result.Headline))
}

func readJobOptions(c *cli.Context, step string) (jobdump.Options, error) {
	rules, err := readRules(c)
	if err != nil {
		return jobdump.Options{}, err
	}
	options := jobdump.Options{Step: step, AllThreads: c.Bool("all"), Rules: rules}
	if len(encodeRules(rules.UserRules())) > maxSentRulesBytes {
		return options, fmt.Errorf("cannot send more than %d KiB of rules to the job's nodes", maxSentRulesBytes>>10)
	}
	options.NodeTimeout, err = readNodeTimeout(c)
	return options, err
}

func dumpProcesses(c *cli.Context) error {
	// The shell splits "--pid $(pgrep python)" into one value and further arguments.
	pids, err := parsePIDs(strings.Join(append(c.StringSlice("pid"), c.Args().Slice()...), " "))
	if err != nil {
		return err
	}
	rules, err := readRules(c)
	if err != nil {
		return err
	}
	evidence, err := node.SampleUnsupervised(c.Context, pids)
	if err != nil {
		return err
	}
	incident := record.NewIncident(time.Now(), rules.Stall(evidence), evidence.Processes)
	incident.Host, _ = os.Hostname()
	return showSnapshot(c, incident)
}

// parsePIDs reads pids that are separated by commas or white space.
func parsePIDs(list string) ([]int, error) {
	const badValue = "bad value %q for --pid: use a process id"
	var pids []int
	for word := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		pid, err := strconv.ParseUint(word, 10, 31)
		if err != nil {
			return nil, fmt.Errorf(badValue, word)
		}
		pids = append(pids, int(pid))
	}
	if len(pids) == 0 {
		return nil, fmt.Errorf(badValue, list)
	}
	return pids, nil
}
