package cli

import (
	"errors"
	"os"
	"runtime/debug"
	"slices"

	"github.com/urfave/cli/v2"

	"stepwatch/analyze"
	"stepwatch/record"
)

func analyzeCommand() *cli.Command {
	return &cli.Command{
		Name:  "analyze",
		Usage: "explain a failure from its logs and dumps, or replay the decisions of a run",
		UsageText: "stepwatch analyze [--json] [--rules FILE] FILE|FOLDER...\n" +
			"stepwatch analyze [--json | --fixture FOLDER] [--rules FILE] RUN",
		Description: "A FILE is a job's log, the kernel's log, a flight recorder dump, " +
			"or stacks from gdb, py-spy and others.\n" +
			`Give all the files of one job. The file "-" is standard input.` + "\n" +
			runArgumentHelp + "\nThe folder of one incident, or one evidence file, can stand in the place of RUN.",
		Flags: []cli.Flag{
			jsonFlag(),
			rulesFlag(""),
			configFlag(""),
			&cli.StringFlag{Name: "fixture", Usage: "write the evidence into `FOLDER` as an anonymised test case"},
		},
		Action: analyzeArguments,
	}
}

func analyzeArguments(c *cli.Context) error {
	paths := c.Args().Slice()
	if len(paths) == 0 {
		return usageError(c.Command, errors.New("no file, job id or run directory to analyze"))
	}
	isReplay := c.IsSet("fixture") || slices.ContainsFunc(paths, record.IsForReplay)
	if isReplay && !isGiven(c, "config") {
		// A run has stored the rules of its config file. Today's file must not take their place unasked.
		_ = c.Set("config", os.DevNull)
	}
	rules, err := readRules(c)
	switch {
	case err != nil:
		return err
	case !isReplay:
		// Decoding a pickle makes much garbage. Collecting it less often halves the time, and the limit bounds the
		// cost.
		debug.SetGCPercent(500)
		debug.SetMemoryLimit(160 << 20)
		result, err := analyze.Files(rules, paths)
		if err != nil {
			return err
		}
		return showIncident(c, result.Incident, result.Headline)
	case len(paths) > 1:
		return usageError(c.Command, errors.New("give only one run, incident or evidence file at a time"))
	case c.IsSet("fixture"):
		return writeFixture(c, rules, paths[0])
	}
	return replayEvidence(c, rules, paths[0])
}
