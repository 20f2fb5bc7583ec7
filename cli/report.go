package cli

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	"stepwatch/record"
	"stepwatch/report"
)

func reportCommand() *cli.Command {
	return &cli.Command{
		Name: "report", Usage: "tell what happened in a run", UsageText: "stepwatch report [--json | --html FILE] [DIR]",
		Flags: []cli.Flag{jsonFlag(), &cli.StringFlag{Name: "html", Usage: "write a page to `FILE`, or with - to stdout"}}, Before: atMost(1),
		Action: func(c *cli.Context) error {
			if c.IsSet("html") && c.Bool("json") {
				return usageError(c.Command, errors.New("choose one of --json and --html"))
			}
			run, err := record.Read(c.Args().First())
			if err != nil {
				return err
			}
			if !c.IsSet("html") {
				return show(c, run, func() string { return report.Run(run) })
			}
			var page bytes.Buffer
			if err = report.HTML(&page, run); err == nil && c.String("html") == "-" {
				_, err = page.WriteTo(os.Stdout)
			} else if err == nil {
				err = os.WriteFile(c.String("html"), page.Bytes(), 0o600)
			}
			if err != nil {
				return fmt.Errorf("cannot write the page: %w", err)
			}
			return nil
		},
	}
}
