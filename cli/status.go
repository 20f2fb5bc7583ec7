package cli

import (
	"math"
	"os"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
	"stepwatch/record"
	"stepwatch/report"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name: "status", Usage: "show a run's ranks, from any node with the same home", UsageText: "stepwatch status [--json] [--watch] [DIR]",
		Flags:  []cli.Flag{jsonFlag(), &cli.BoolFlag{Name: "watch", Usage: "refresh until the run is over", DisableDefaultText: true}},
		Before: atMost(1),
		Action: func(c *cli.Context) error {
			for dir := c.Args().First(); ; time.Sleep(time.Second) {
				run, err := record.Read(dir)
				if err != nil {
					return err
				}
				dir = run.Dir // and not another that starts meanwhile
				status := run.Status(alive(run))
				err = show(c, status, func() string { return statusText(run, status, c.Bool("watch")) })
				if err != nil || !c.Bool("watch") || status.State == record.Ended || status.State == record.Dead {
					return err
				}
			}
		},
	}
}

// alive tells whether a run's supervisor is, or nil where its processes are out of our sight.
func alive(run *record.Run) *bool {
	if run.Machine == "" || run.Machine != proc.Machine() {
		return nil
	}
	p, err := proc.Find(run.PID)
	return new(err == nil && !p.Dead() && p.Start == run.Birth)
}

func statusText(run *record.Run, status record.Status, inPlace bool) string {
	size, err := unix.IoctlGetWinsize(1, unix.TIOCGWINSZ)
	if err != nil || os.Getenv("TERM") == "dumb" {
		return report.Status(run, status, math.MaxInt, false)
	}
	text := report.Status(run, status, max(int(size.Row), 24)-8, os.Getenv("NO_COLOR") == "")
	if inPlace { // each line is drawn over the old one, so nothing flickers
		text = "\x1b[H" + strings.ReplaceAll(text, "\n", "\x1b[K\n") + "\x1b[J"
	}
	return text
}
