package cli

import (
	"math"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/record"
	"stepwatch/report"
)

const runsCommandName = "runs"

// maxRunsOnTerminal keeps the latest runs from scrolling away, unless the user has said which runs to list.
const maxRunsOnTerminal = 30

// runArgumentHelp ends the description of each command that takes a run.
const runArgumentHelp = "RUN is a Slurm job id, such as 48211 or 48211_7, or a run directory."

func runsCommand() *cli.Command {
	return &cli.Command{
		Name:      runsCommandName,
		Usage:     "list your runs, the latest first",
		UsageText: "stepwatch runs [--since TIME] [--trouble] [--all] [--json] [RUN...]",
		Description: "For example: stepwatch runs --since 1d --trouble\n" +
			runArgumentHelp + " The id of a job array lists all its tasks.",
		Flags:  append(selectionFlags(), jsonFlag()),
		Action: listRuns,
	}
}

// selectionFlags choose among the user's runs, for "runs" and for "report --html".
func selectionFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "since", Usage: "only the runs that were active within the last `TIME`, such as 12h"},
		commandSwitch("trouble", "only the runs with an incident, a failure, a slowdown or a serious warning"),
		commandSwitch("all", "all your runs"),
	}
}

func hasSelectionFlag(c *cli.Context) bool {
	return c.IsSet("since") || c.Bool("trouble") || c.Bool("all")
}

// selectRuns returns the runs that the arguments name, or else all runs, as far as they pass the selectionFlags.
func selectRuns(c *cli.Context, detail record.Detail) ([]*record.Run, error) {
	flags := flagReader{context: c}
	since := flags.durationOr("since", 0)
	if flags.err != nil {
		return nil, flags.err
	}
	runs, err := readRuns(c.Args().Slice(), detail)
	return slices.DeleteFunc(runs, func(run *record.Run) bool {
		isTooOld := since > 0 && !run.IsActive() && time.Since(run.LastSeen) > since
		return isTooOld || c.Bool("trouble") && len(report.Trouble(run)) == 0
	}), err
}

func readRuns(names []string, detail record.Detail) ([]*record.Run, error) {
	if len(names) > 0 {
		return record.ListNamed(names, detail)
	}
	runs, err := record.List(detail)
	if err != nil && len(runs) > 0 { // A file system that hangs must not hide the runs on the others.
		printError("warning: " + err.Error())
		return runs, nil
	}
	return runs, err
}

func listRuns(c *cli.Context) error {
	runs, err := selectRuns(c, record.Brief)
	if err != nil {
		return err
	}
	summaries := []report.Summary{}
	for _, run := range runs {
		summaries = append(summaries, report.NewSummary(run))
	}
	list := struct {
		Runs           []report.Summary       `json:"runs"`
		RepeatCulprits []report.RepeatCulprit `json:"repeat_culprits"`
	}{summaries, report.RepeatCulprits(runs)}
	return show(c, list, func() string { return runsText(c, runs) })
}

func runsText(c *cli.Context, runs []*record.Run) string {
	hasChosen := hasSelectionFlag(c) || c.NArg() > 0
	switch {
	case len(runs) > 0 && hasChosen:
		return report.Runs(runs, stdoutTerminal(), math.MaxInt)
	case len(runs) > 0:
		return report.Runs(runs, stdoutTerminal(), maxRunsOnTerminal)
	case hasChosen:
		return "no run matches\n"
	}
	state, _ := record.StateDir() // Without a state folder, there would have been an error.
	return report.OneLine("no run is recorded in "+state) + "\n"
}
