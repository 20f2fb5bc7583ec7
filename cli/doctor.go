package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/proc"
	"stepwatch/report"
	"stepwatch/supervisor/doctor"
)

const doctorCommandName = "doctor"

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:      doctorCommandName,
		Usage:     "say what works on this machine, and how to mend the rest",
		UsageText: "stepwatch doctor [--json] [--python PATH] [[--timeout TIME] -- COMMAND...]",
		Description: "With a COMMAND, it runs a tiny Python job through your wrapper or container, " +
			"in the place of your training.\nFor example: stepwatch doctor -- apptainer exec image.sif",
		Flags: []cli.Flag{
			jsonFlag(),
			&cli.StringFlag{
				Name:        "python",
				DefaultText: doctor.DefaultPython,
				Usage:       "try the hook in the Python at `PATH`",
			},
			&cli.StringFlag{
				Name:        "timeout",
				DefaultText: "15m",
				Usage:       "the `TIME` that COMMAND may take to start the job",
			},
		},
		Action: func(c *cli.Context) error {
			results, err := examine(c)
			if err != nil {
				return err
			}
			return show(c, map[string]any{"checks": results}, func() string { return doctorText(results) })
		},
	}
}

func examine(c *cli.Context) ([]doctor.Result, error) {
	flags := flagReader{context: c}
	wrapper := doctor.Wrapper{
		Command:      withoutLeadingStepwatch(c.Args().Slice()),
		Python:       c.String("python"),
		StartTimeout: flags.durationOr("timeout", 15*time.Minute),
	}
	switch {
	case flags.err != nil:
		return nil, flags.err
	case len(wrapper.Command) == 0:
		return doctor.Examine(c.Context, cmp.Or(wrapper.Python, doctor.DefaultPython)), nil
	}
	printError("trying " + wrapper.String())
	return examineUntilSignal(c, wrapper)
}

// examineUntilSignal lets the trial clean up after Ctrl-C and the like, and then ends with the signal's exit code.
func examineUntilSignal(c *cli.Context, wrapper doctor.Wrapper) ([]doctor.Result, error) {
	signals := make(chan os.Signal, 1)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP} {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	defer signal.Stop(signals)
	ctx, cancel := context.WithCancel(c.Context)
	defer cancel()
	results := make(chan []doctor.Result)
	go func() { results <- wrapper.Examine(ctx) }()
	select {
	case examined := <-results:
		return examined, nil
	case received := <-signals:
		cancel()
		<-results
		code := 128 + int(received.(syscall.Signal))
		proc.DieIfInterrupted(code)
		return nil, exitCode(code)
	}
}

// withoutLeadingStepwatch drops "stepwatch run" and its flags from a line that the user has pasted whole.
func withoutLeadingStepwatch(command []string) []string {
	if len(command) == 0 || filepath.Base(command[0]) != "stepwatch" {
		return command
	}
	command = command[1:]
	if len(command) > 0 && command[0] == runCommandName {
		command = command[1:]
	}
	for len(command) > 0 && strings.HasPrefix(command[0], "-") {
		words := 1
		if takesValue(runCommand(), strings.TrimLeft(command[0], "-")) {
			words = 2
		}
		command = command[min(words, len(command)):]
	}
	return command
}

func doctorText(results []doctor.Result) string {
	var text strings.Builder
	for _, result := range results {
		works := "no"
		if result.Works {
			works = "ok"
		}
		lines := strings.Split(result.Message, "\n")
		fmt.Fprintf(&text, "%-3s %-10s %s\n", works, result.Check, report.Plain(lines[0]))
		for _, line := range lines[1:] {
			fmt.Fprintf(&text, "%14s %s\n", "|", report.Plain(line))
		}
		if result.Remedy != "" {
			fmt.Fprintf(&text, "%14s %s\n", "->", report.OneLine(result.Remedy))
		}
	}
	return text.String()
}
