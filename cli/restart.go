package cli

import (
	"github.com/urfave/cli/v2"

	"stepwatch/supervisor/control"
)

func restartCommand() *cli.Command {
	return &cli.Command{
		Name:      "restart",
		Usage:     "snapshot a running job and start it again",
		UsageText: "stepwatch restart [DIR]",
		Description: "It returns once the supervisor has the request. " +
			"The restart does not count against --max-restarts.",
		Before: atMostArguments(1),
		Action: func(c *cli.Context) error {
			_, err := sendToRun(c, control.Restart)
			return err
		},
	}
}
