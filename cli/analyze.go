package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// maxDumpBytes bounds each stack dump that analyze reads.
const maxDumpBytes = 32 << 20

func analyzeCommand() *cli.Command {
	return &cli.Command{
		Name:  "analyze",
		Usage: "diagnose a hang from saved stacks, or replay the decisions of a run",
		UsageText: "stepwatch analyze [--json] FILE...\n" +
			"stepwatch analyze [--json | --fixture FOLDER] DIR",
		Description: "A FILE has stacks from gdb, py-spy or faulthandler. " +
			`Give one for each rank, or one with headings such as "rank 0".` + "\n" +
			`The file "-" is standard input. DIR is a run directory, the folder of an incident, or an evidence file.`,
		Flags: []cli.Flag{
			jsonFlag(),
			&cli.StringFlag{Name: "fixture", Usage: "write the evidence into `FOLDER` as an anonymised test case"},
		},
		Action: analyze,
	}
}

func analyze(c *cli.Context) error {
	paths := c.Args().Slice()
	switch {
	case len(paths) == 0:
		return usageError(c.Command, errors.New("no file or run directory to analyze"))
	case !c.IsSet("fixture") && !slices.ContainsFunc(paths, record.IsForReplay):
		return analyzeStackDumps(c, paths)
	case len(paths) > 1:
		return usageError(c.Command, errors.New("give only one run directory, incident or evidence file at a time"))
	case c.IsSet("fixture"):
		return writeFixture(c, paths[0])
	}
	return replayEvidence(c, paths[0])
}

func analyzeStackDumps(c *cli.Context, paths []string) error {
	var processes []stacks.Process
	for _, path := range paths {
		found, err := parseStackDump(path)
		if err != nil {
			return err
		}
		processes = append(processes, found...)
	}
	processes = stacks.AssignRanks(processes)
	incident := record.NewIncident(time.Now(), diagnose.NewRules().SavedStacks(processes), processes)
	headline := fmt.Sprintf("the stacks of %d ranks", len(processes))
	if len(processes) == 1 {
		headline = "the stacks of one rank"
	}
	return showIncident(c, incident, headline)
}

const expectedStacks = `the output of gdb's "bt" (lines like "#0 0x... in f ()"), ` +
	`of "py-spy dump" (from "Thread 1 (idle)" on) or of faulthandler (lines like 'File "a.py", line 1 in f')`

func parseStackDump(path string) ([]stacks.Process, error) {
	text, err := readStackDump(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", path, err)
	}
	processes := stacks.Parse(text)
	if len(processes) == 0 {
		return nil, fmt.Errorf("cannot find a stack in %s: expected %s", path, expectedStacks)
	}
	if len(processes) == 1 && processes[0].Rank == launcher.NoRank {
		processes[0].Rank = stacks.RankIn(filepath.Base(path))
	}
	return processes, nil
}

func readStackDump(path string) ([]byte, error) {
	file := os.Stdin
	if path != "-" {
		var err error
		file, err = os.Open(path)
		if err != nil {
			return nil, errors.Unwrap(err) // The caller names the file.
		}
		defer file.Close()
	}
	tooLarge := fmt.Errorf("it is larger than %d MiB; cut it down to the stacks", maxDumpBytes>>20)
	if info, err := file.Stat(); err == nil && info.Size() > maxDumpBytes {
		return nil, tooLarge
	}
	text, err := io.ReadAll(io.LimitReader(file, maxDumpBytes+1))
	if len(text) > maxDumpBytes {
		return nil, tooLarge
	}
	return text, err
}
