package cli

import (
	"math"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/record"
	"stepwatch/report"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:      "status",
		Usage:     "show how far a run and each of its ranks have got",
		UsageText: "stepwatch status [--json] [--watch] [RUN]",
		Description: "It works on any node that has your home directory, such as the login node.\n" +
			runArgumentHelp + " The default is your latest run.",
		Flags:  []cli.Flag{jsonFlag(), commandSwitch("watch", "refresh until the run is over")},
		Before: atMostArguments(1),
		Action: showStatus,
	}
}

func showStatus(c *cli.Context) error {
	name := c.Args().First()
	watches := c.Bool("watch")
	for {
		run, err := record.Read(name)
		if err != nil {
			return err
		}
		status := run.Status(run.SupervisorIsAlive())
		err = show(c, status, func() string { return statusText(run, status, watches) })
		if err != nil || !watches || status.State == record.Ended || status.State == record.Dead {
			return err
		}
		name = run.Log // This keeps to the same run, even if a later one starts meanwhile.
		time.Sleep(time.Second)
	}
}

// These are the terminal's control sequences.
const (
	cursorHome       = "\x1b[H"
	clearRestOfLine  = "\x1b[K"
	clearRestOfLines = "\x1b[J"
)

// statusText fits the status to the terminal, if stdout is one. With redraw, it replaces what the terminal shows.
func statusText(run *record.Run, status record.Status, redraw bool) string {
	terminal := stdoutTerminal()
	if !terminal.Exists() {
		return report.Status(run, status, math.MaxInt, false)
	}
	const rowsAroundRanks = 8
	text := report.Status(run, status, terminal.Rows-rowsAroundRanks, terminal.Colour)
	if redraw { // Each line is drawn over the old one, so that nothing flickers.
		text = cursorHome + strings.ReplaceAll(text, "\n", clearRestOfLine+"\n") + clearRestOfLines
	}
	return text
}
