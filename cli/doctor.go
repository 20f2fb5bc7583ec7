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
		Usage:     "check what works on this machine, and show your settings",
		UsageText: "stepwatch doctor [--json] [--config FILE] [--python PATH] [[--timeout TIME] -- COMMAND...]",
		Description: "With a COMMAND, doctor tries your wrapper or container, with a tiny Python job instead of " +
			"your training.\nFor example: stepwatch doctor -- apptainer exec image.sif",
		Flags: []cli.Flag{
			jsonFlag(),
			configFlag(""),
			&cli.StringFlag{
				Name:        "python",
				DefaultText: doctor.DefaultPython,
				Usage:       "check that stepwatch can count steps in the Python at `PATH`",
			},
			&cli.StringFlag{
				Name:        "timeout",
				DefaultText: "15m",
				Usage:       "give COMMAND this `TIME` to start the job",
			},
		},
		Action: runDoctor,
	}
}

func runDoctor(c *cli.Context) error {
	runArgs, command := splitPastedLine(c.Args().Slice())
	results, err := examine(c, command)
	if err != nil {
		return err
	}
	if isGiven(c, "config") {
		runArgs = append([]string{"--config", c.String("config")}, runArgs...)
	}
	shown, settingsResults := examineSettings(runArgs)
	for _, result := range settingsResults {
		// With a COMMAND, show the check of the settings only if it has failed.
		if len(command) == 0 || !result.Works {
			results = append(results, result)
		}
	}
	return show(c, map[string]any{"checks": results, "settings": shown}, func() string {
		if len(command) > 0 && len(runArgs) == 0 { // The user is asking about the wrapper alone.
			return doctorText(results)
		}
		return doctorText(results) + settingsText(shown)
	})
}

func examine(c *cli.Context, command []string) ([]doctor.Result, error) {
	flags := flagReader{context: c}
	wrapper := doctor.Wrapper{
		Command:      command,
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

// splitPastedLine separates "stepwatch run" and its flags from the command, in a line that the user has pasted whole.
func splitPastedLine(line []string) (runFlags, command []string) {
	if len(line) == 0 || filepath.Base(line[0]) != "stepwatch" {
		return nil, line
	}
	line = line[1:]
	if len(line) > 0 && line[0] == runCommandName {
		line = line[1:]
	}
	end := 0
	for end < len(line) && strings.HasPrefix(line[end], "-") {
		if takesValue(runCommand(), strings.TrimLeft(line[end], "-")) {
			end++
		}
		end++
	}
	end = min(end, len(line))
	return line[:end], line[end:]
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
