package cli

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"stepwatch/report"
	"stepwatch/supervisor/doctor"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:      "doctor",
		Usage:     "say what works on this machine, and how to mend the rest",
		UsageText: "stepwatch doctor [--json] [--python PATH]",
		Flags: []cli.Flag{
			jsonFlag(),
			&cli.StringFlag{
				Name: "python", Value: "python3", DefaultText: "python3", Usage: "try the hook in the Python at `PATH`",
			},
		},
		Before: atMostArguments(0),
		Action: func(c *cli.Context) error {
			results := doctor.Examine(c.Context, c.String("python"))
			return show(c, map[string]any{"checks": results}, func() string { return doctorText(results) })
		},
	}
}

func doctorText(results []doctor.Result) string {
	var text strings.Builder
	for _, result := range results {
		works := "no"
		if result.Works {
			works = "ok"
		}
		fmt.Fprintf(&text, "%-3s %-10s %s\n", works, result.Check, report.Plain(result.Message))
		if result.Remedy != "" {
			fmt.Fprintf(&text, "%14s %s\n", "->", result.Remedy)
		}
	}
	return text.String()
}
