package cli

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/supervisor"
)

func runCommand() *cli.Command {
	const judging, acting, sensing, telling = "1. When it is a stall", "2. What is done", "3. Progress", "4. Reporting"
	return &cli.Command{
		Name: "run", Usage: "supervise a command; the word run may be left out", UsageText: "stepwatch [run] [flags] [--] COMMAND...",
		Description: "A TIME is 90, 90s, 1.5h or 01:30:00, and 0 switches a timeout off.",
		Flags: []cli.Flag{
			option(judging, "timeout", "auto", "the longest `TIME` idle with no progress; auto is 5m, raised by gaps that the job has survived"),
			option(judging, "startup-timeout", "30m, or --timeout", "the same `TIME` before an attempt's first step"),
			option(judging, "busy-timeout", "2h", "the longest `TIME` with no progress while visibly working"),
			toggle(judging, "per-rank", "one silent, idle rank is a stall even while others advance"),
			option(acting, "max-restarts", "3", "stop after `N` restarts in a row that bring no new progress"),
			option(acting, "backoff", "0, then growing", "the `TIME` to wait before a restart"),
			option(acting, "kill-after", "5s", "the `TIME` from our TERM to our KILL"),
			option(acting, "reap-timeout", "60s", "the `TIME` after KILL at which a process counts as a survivor"),
			toggle(acting, "observe", "diagnose and report, but never kill or restart"),
			probeTimeoutFlag(acting),
			option(sensing, "progress-regex", "", "lines that match `REGEX` are steps; its first group is the counter"),
			&cli.StringSliceFlag{
				Category: sensing, Name: "progress-file", KeepSpace: true, EnvVars: []string{variableOf("progress-file")},
				Usage: "a change of a file that matches `GLOB` is a step",
			},
			toggle(sensing, "no-inject", "do not hook into Python"),
			toggle(sensing, "no-capture", "give the job our own stdout and stderr, and do not read its output"),
			option(telling, "dir", "", "keep the record in `DIR`"),
			option(telling, "collect", "", "run `CMD` for each culprit before the kill, with STEPWATCH_PID set"),
			toggle(telling, "verbose", "say what each look at the job has found"),
		},
		Action: func(c *cli.Context) error {
			config, err := runConfig(c)
			if err != nil {
				return err
			}
			return exitCode(supervisor.Run(config))
		},
	}
}

func runConfig(c *cli.Context) (config supervisor.Config, err error) {
	v, m, n := &values{Context: c}, &config.Machine, &config.Node
	var timeout *time.Duration
	if c.String("timeout") != "auto" {
		timeout = v.duration("timeout")
	}
	startup := v.duration("startup-timeout")
	m.Timeout, m.RaiseTimeout = *cmp.Or(timeout, new(5*time.Minute)), timeout == nil
	m.StartupTimeout, m.LearnStartup = *cmp.Or(startup, timeout, new(30*time.Minute)), startup == nil
	m.BusyTimeout = v.durationOr("busy-timeout", 2*time.Hour)
	m.PerRank, m.Observe = c.Bool("per-rank"), c.Bool("observe")
	m.Policy.MaxRestarts, m.Policy.Backoff = 3, v.duration("backoff")
	v.parse("max-restarts", func(text string) error {
		count, err := strconv.ParseUint(text, 10, 31)
		if m.Policy.MaxRestarts = int(count); err != nil {
			return errors.New("use a whole number, 0 or more")
		}
		return nil
	})

	n.Command, n.Inject, n.Capture, n.Collect = c.Args().Slice(), !c.Bool("no-inject"), !c.Bool("no-capture"), c.String("collect")
	n.KillAfter, n.ReapTimeout = v.durationOr("kill-after", 5*time.Second), v.durationOr("reap-timeout", time.Minute)
	n.ProbeTimeout, m.Linger = v.probeTimeout(), n.KillAfter
	v.parse("progress-regex", func(text string) (err error) {
		if n.ProgressPattern, err = regexp.Compile(text); err == nil && text == "" {
			err = errors.New("it would match every line")
		} else if err == nil && !n.Capture {
			err = errors.New("with --no-capture there is no output to match")
		}
		return err
	})
	for _, pattern := range c.StringSlice("progress-file") {
		if _, err := filepath.Match(pattern, ""); err != nil {
			return config, fmt.Errorf("bad value %q for --progress-file: %w", pattern, err)
		}
		if pattern != "" {
			n.ProgressFiles = append(n.ProgressFiles, pattern)
		}
	}
	config.Dir, config.Verbose = c.String("dir"), c.Bool("verbose")

	if v.err == nil && len(n.Command) == 0 {
		return config, errors.New("no command to run; try: stepwatch python train.py, or stepwatch --help")
	}
	return config, v.err
}
