package cli

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"stepwatch/report"
	"stepwatch/supervisor/doctor"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name: "doctor", Usage: "say what works on this machine, and how to mend the rest", UsageText: "stepwatch doctor [--json] [--python PATH]",
		Flags:  []cli.Flag{jsonFlag(), &cli.StringFlag{Name: "python", Value: "python3", DefaultText: "python3", Usage: "try the hook in the Python at `PATH`"}},
		Before: atMost(0),
		Action: func(c *cli.Context) error {
			results := doctor.Examine(c.Context, c.String("python"))
			return show(c, map[string]any{"checks": results}, func() (text string) {
				for _, r := range results {
					text += fmt.Sprintf("%-3s %-10s %s\n", map[bool]string{true: "ok", false: "no"}[r.Works], r.Check, report.Plain(r.Message))
					if r.Remedy != "" {
						text += fmt.Sprintf("%14s %s\n", "->", r.Remedy)
					}
				}
				return text
			})
		},
	}
}
