package cli

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"stepwatch/record"
	"stepwatch/report"
)

func reportCommand() *cli.Command {
	return &cli.Command{
		Name:  "report",
		Usage: "tell what happened in a run, or write a web page about one run or many",
		UsageText: "stepwatch report [--json] [RUN]\n" +
			"stepwatch report --html FILE [--since TIME] [--trouble] [--all] [RUN...]",
		Description: "For example: stepwatch report --html night.html --since 1d\n" +
			runArgumentHelp + " The default is your latest run.",
		Flags: append([]cli.Flag{
			jsonFlag(),
			&cli.StringFlag{Name: "html", Usage: "write a web page to `FILE`, or to standard output if that is -"},
		}, selectionFlags()...),
		Action: reportRuns,
	}
}

func reportRuns(c *cli.Context) error {
	const remedy = `for many runs, add --html FILE or use "stepwatch runs"`
	switch {
	case c.IsSet("html") && c.Bool("json"):
		return usageError(c.Command, errors.New("choose one of --json and --html"))
	case c.IsSet("html"):
		return reportAsPage(c)
	case c.NArg() > 1:
		return fmt.Errorf("unexpected argument %q; "+remedy, c.Args().Get(1))
	case hasSelectionFlag(c):
		return errors.New("cannot use --since, --trouble or --all here; " + remedy)
	}
	run, err := record.Read(c.Args().First())
	if err != nil {
		return err
	}
	withAccount := struct {
		*record.Run
		Account report.Account `json:"account"`
	}{run, report.NewAccount(run)}
	return show(c, withAccount, func() string {
		// Only a job id can name further runs. The report stands even if those cannot be listed.
		named, _ := record.ListNamed(c.Args().Slice(), record.Brief)
		return report.Run(run) + report.OtherRuns(named, run)
	})
}

func reportAsPage(c *cli.Context) error {
	path := c.String("html")
	// In "--html 48211" and "--html --trouble", the file has been forgotten.
	if path == "" || record.IsJobID(path) || strings.HasPrefix(path, "--") || namesRun(path) {
		return usageError(c.Command, errors.New("--html needs the name of a file, such as page.html"))
	}
	var page bytes.Buffer
	if err := renderPage(c, &page); err != nil {
		return err
	}
	var err error
	if path == "-" {
		_, err = page.WriteTo(os.Stdout)
	} else {
		err = os.WriteFile(path, page.Bytes(), 0o600)
	}
	if err != nil {
		return fmt.Errorf("cannot write the page: %w", err)
	}
	return nil
}

func namesRun(name string) bool {
	// Reading a pipe or a device, such as /dev/stdout, could block.
	if info, err := os.Stat(name); err == nil && !info.IsDir() && !info.Mode().IsRegular() {
		return false
	}
	_, err := record.Read(name)
	return err == nil
}

// renderPage makes the page of one run if the command line names just one, and otherwise the page of many runs.
func renderPage(c *cli.Context, page *bytes.Buffer) error {
	if c.NArg() == 0 && !hasSelectionFlag(c) {
		latest, err := record.Read("")
		if err != nil {
			return err
		}
		return report.HTML(page, latest)
	}
	runs, err := selectRuns(c, record.WithoutProcesses)
	switch {
	case err != nil:
		return err
	case len(runs) == 1 && !hasSelectionFlag(c):
		return report.HTML(page, runs[0])
	}
	return report.OverviewHTML(page, runs)
}
