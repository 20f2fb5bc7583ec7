package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"stepwatch/record"
	"stepwatch/report"
)

func printError(message string) { fmt.Fprintln(os.Stderr, "stepwatch:", report.Plain(message)) }

// show prints value as JSON if --json was given, and otherwise prints the text.
func show(c *cli.Context, value any, text func() string) error {
	if !c.Bool("json") {
		_, err := os.Stdout.WriteString(text())
		return err
	}
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", " ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// stdoutTerminal returns the zero value unless stdout is a terminal that understands control sequences.
func stdoutTerminal() report.Terminal {
	size, err := unix.IoctlGetWinsize(unix.Stdout, unix.TIOCGWINSZ)
	if err != nil || os.Getenv("TERM") == "dumb" {
		return report.Terminal{}
	}
	const usualRows, usualColumns = 24, 80 // A terminal that does not know its size gives 0.
	return report.Terminal{
		Rows:    max(int(size.Row), usualRows),
		Columns: cmp.Or(int(size.Col), usualColumns),
		Colour:  os.Getenv("NO_COLOR") == "",
	}
}

// showIncident prints a diagnosis with its stacks, and without secrets.
func showIncident(c *cli.Context, incident record.Incident, headline string) error {
	incident = record.Redacted(incident)
	return show(c, incident, func() string {
		stacks := report.Groups(incident.Groups)
		if c.Bool("all") {
			stacks = report.Stacks(incident)
		}
		if stacks != "" {
			stacks = "stacks, innermost call first:\n" + stacks
		}
		return headline + "\n" + report.Incident(incident, "") + stacks
	})
}
