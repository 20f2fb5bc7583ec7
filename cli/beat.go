package cli

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"stepwatch/supervisor/heartbeat"
)

func beatCommand() *cli.Command {
	return &cli.Command{
		Name:        "beat",
		Usage:       "report a step from a shell script",
		UsageText:   "stepwatch beat [--step N] [--phase NAME [--phase-timeout TIME]]",
		Description: "It does nothing in a script that does not run under stepwatch.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "step", Usage: "the step's number, `N`; without it, the count goes up by one"},
			&cli.StringFlag{Name: "phase", Usage: "enter the phase `NAME`, which lasts until the next beat"},
			&cli.StringFlag{Name: "phase-timeout", Usage: "during that phase, use `TIME` instead of --timeout"},
		},
		Before: atMostArguments(0),
		Action: beat,
	}
}

func beat(c *cli.Context) error {
	flags := &flagReader{context: c}
	var step *int64
	flags.parse("step", func(text string) error {
		number, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
		if err != nil {
			return errors.New("use a whole number")
		}
		step = &number
		return nil
	})
	phase := heartbeat.Phase{Name: strings.TrimSpace(c.String("phase")), Timeout: flags.duration("phase-timeout")}
	if phase.Timeout != nil && phase.Name == "" {
		return errors.New("--phase-timeout needs --phase")
	}
	if flags.err != nil {
		return flags.err
	}
	if socket := os.Getenv(heartbeat.SocketVariable); socket != "" {
		_ = heartbeat.Beat(socket, step, phase) // A script under "set -e" must not die because the supervisor is gone.
	}
	return nil
}
