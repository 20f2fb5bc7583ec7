package cli

import (
	"github.com/urfave/cli/v2"

	"stepwatch/report"
	"stepwatch/supervisor/record"
)

func reportCommand() *cli.Command {
	return &cli.Command{
		Name: "report", Usage: "tell what happened in a run", UsageText: "stepwatch report [--json] [DIR]",
		Flags: []cli.Flag{jsonFlag()}, Before: atMost(1),
		Action: func(c *cli.Context) error {
			run, err := record.Read(c.Args().First())
			if err != nil {
				return err
			}
			return show(c, run, func() string { return report.Run(run) })
		},
	}
}
