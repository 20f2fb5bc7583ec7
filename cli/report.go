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
		Name:      "report",
		Usage:     "tell what happened in a run",
		UsageText: "stepwatch report [--json | --html FILE] [DIR]",
		Flags: []cli.Flag{
			jsonFlag(),
			&cli.StringFlag{Name: "html", Usage: "write a page to `FILE`, or with - to stdout"},
		},
		Before: atMostArguments(1),
		Action: reportRun,
	}
}

func reportRun(c *cli.Context) error {
	if c.IsSet("html") && c.Bool("json") {
		return usageError(c.Command, errors.New("choose one of --json and --html"))
	}
	run, err := record.Read(c.Args().First())
	if err != nil {
		return err
	}
	if !c.IsSet("html") {
		withAccount := struct {
			*record.Run
			Account report.Account `json:"account"`
		}{run, report.NewAccount(run)}
		return show(c, withAccount, func() string { return report.Run(run) })
	}
	if err := writePage(c.String("html"), run); err != nil {
		return fmt.Errorf("cannot write the page: %w", err)
	}
	return nil
}

func writePage(path string, run *record.Run) error {
	var page bytes.Buffer
	if err := report.HTML(&page, run); err != nil {
		return err
	}
	if path == "-" {
		_, err := page.WriteTo(os.Stdout)
		return err
	}
	return os.WriteFile(path, page.Bytes(), 0o600)
}
