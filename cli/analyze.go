package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// maxText bounds each file that analyze reads.
const maxText = 32 << 20

func analyzeCommand() *cli.Command {
	return &cli.Command{
		Name: "analyze", Usage: "diagnose a hang from saved gdb, py-spy or faulthandler stacks", UsageText: "stepwatch analyze [--json] FILE...",
		Description: `Give one file for each rank, or one with headings such as "rank 0". The file "-" is standard input.`,
		Flags:       []cli.Flag{jsonFlag()},
		Action: func(c *cli.Context) error {
			if c.NArg() == 0 {
				return usageError(c.Command, errors.New("no file to analyze"))
			}
			var processes []stacks.Process
			for _, name := range c.Args().Slice() {
				found, err := parseFile(name)
				if err != nil {
					return err
				}
				processes = append(processes, found...)
			}
			processes = stacks.Number(processes)
			incident := record.NewIncident(diagnose.NewRules().SavedStacks(processes), processes)
			headline := fmt.Sprintf("the stacks of %d ranks", len(processes))
			if len(processes) == 1 {
				headline = "the stacks of one rank"
			}
			return showIncident(c, incident, headline)
		},
	}
}

func parseFile(name string) ([]stacks.Process, error) {
	text, err := readText(name)
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", name, err)
	}
	processes := stacks.Parse(text)
	if len(processes) == 0 {
		return nil, fmt.Errorf(`cannot find a stack in %s: expected the output of gdb's "bt" (lines like "#0 0x... in f ()"), `+
			`of "py-spy dump" (from "Thread 1 (idle)" on) or of faulthandler (lines like 'File "a.py", line 1 in f')`, name)
	}
	if len(processes) == 1 && processes[0].Rank == launcher.NoRank {
		processes[0].Rank = stacks.RankIn(filepath.Base(name))
	}
	return processes, nil
}

func readText(name string) ([]byte, error) {
	file := os.Stdin
	if name != "-" {
		var err error
		if file, err = os.Open(name); err != nil {
			return nil, errors.Unwrap(err)
		}
		defer file.Close()
	}
	tooLarge := fmt.Errorf("it is larger than %d MiB; cut it down to the stacks", maxText>>20)
	if info, err := file.Stat(); err == nil && info.Size() > maxText {
		return nil, tooLarge
	}
	text, err := io.ReadAll(io.LimitReader(file, maxText+1))
	if len(text) > maxText {
		return nil, tooLarge
	}
	return text, err
}
