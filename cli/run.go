package cli

import (
	"cmp"
	"errors"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/proc"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor"
	"stepwatch/supervisor/cluster"
)

func runCommand() *cli.Command {
	const (
		judging, acting, sensing  = "When it is a stall", "What is done", "What is progress"
		telling, leaving, joining = "Reporting", "Bad nodes", "Many nodes"
	)
	return &cli.Command{
		Name: "run", Usage: "supervise a command; the word run may be left out", UsageText: "stepwatch [run] [flags] [--] COMMAND...",
		Description: "A TIME is 90, 90s, 1.5h or 01:30:00, and 0 switches it off. --kill-after is also STEPWATCH_KILL_AFTER, and so on.\n" +
			"For example: stepwatch --timeout 10m --checkpoint 'out/*.pt' python train.py",
		Flags: []cli.Flag{
			option(judging, "timeout", "auto: 5m, or more", "the longest `TIME` idle with no progress"),
			option(judging, "startup-timeout", "30m, or --timeout", "the same `TIME` before the first step"),
			option(judging, "busy-timeout", "2h", "the longest `TIME` with no progress while visibly working"),
			toggle(judging, "per-rank", "one silent, idle rank is a stall even while others advance"),
			option(acting, "max-restarts", "3", "stop after `N` restarts that bring no progress"),
			option(acting, "backoff", "0, then growing", "the `TIME` to wait before a restart"),
			option(acting, "kill-after", "5s", "the `TIME` from our TERM to our KILL"),
			option(acting, "reap-timeout", "60s", "the `TIME` after KILL at which a process is a survivor"),
			option(acting, "save-timeout", "10m", "the `TIME` that a kill waits for a growing checkpoint"),
			toggle(acting, "observe", "diagnose and report, but never kill, restart or cordon"),
			probeTimeoutFlag(acting),
			option(sensing, "progress-regex", "", "lines that match `REGEX` are steps; its group is the counter"),
			repeatable(sensing, "progress-file", "a change of a file that matches `GLOB` is a step"),
			repeatable(sensing, "checkpoint", "a new file that matches `GLOB` renews the restart budget"),
			toggle(sensing, "no-inject", "do not hook into Python"),
			toggle(sensing, "no-capture", "give the job our own stdout and stderr, and do not read them"),
			option(telling, "dir", "", "keep the record in `DIR`"),
			option(telling, "collect", "", "run `CMD` for each culprit before the kill, with STEPWATCH_PID set"),
			option(telling, "on-incident", "", "run `CMD` after each incident, with that on stdin as JSON"),
			option(telling, "metrics-listen", "", "serve Prometheus metrics at `HOST:PORT`"),
			option(telling, "metrics-file", "", "keep Prometheus metrics in `FILE`"),
			toggle(telling, "verbose", "say what each look at the job has found"),
			checkFlag(leaving),
			option(leaving, "cordon", "avoid", "the `MODE`: avoid the node, also drain it, or off"),
			option(leaving, "cordon-for", "24h", "the `TIME` for which a node stays on your list"),
			option(leaving, "max-cordons", "3", "one job cordons at most `N` nodes, across requeues"),
			option(leaving, "on-cordon", "", "run `CMD` at a cordon, with STEPWATCH_NODE set"),
			option(leaving, "node-name", "", "the `NAME` by which the scheduler knows this node"),
			option(leaving, "job-id", "", "a `NAME` that stays the same when the job is run again"),
			option(joining, "nodes", "srun's tasks", "this is one of `N` that restart together"),
			option(joining, "node-rank", "$JOB_COMPLETION_INDEX", "its number `N` among them; 0 leads"),
			option(joining, "leader", "", "the `HOST:PORT` at which the leader listens"),
			&cli.BoolFlag{Name: cluster.AgentFlag, Hidden: true},
		},
		Action: func(c *cli.Context) error {
			config, err := runConfig(c)
			if err != nil {
				return err
			}
			if c.Bool(cluster.AgentFlag) && config.Role.Outer == nil { // srun has not passed our variables on
				return proc.Become(config.Node.Command)
			}
			proc.ReapOrphans()
			code := supervisor.Run(config)
			proc.DieIfInterrupted(code)
			return exitCode(code)
		},
	}
}

func runConfig(c *cli.Context) (config supervisor.Config, err error) {
	v, m, n := &values{Context: c}, &config.Machine, &config.Node
	if config.Role, err = locate(v); err != nil {
		return config, err
	}
	config.Version, config.Flags, n.Rank = version(), shared(c), config.Role.Index
	var timeout *time.Duration
	if c.String("timeout") != "auto" {
		timeout = v.duration("timeout")
	}
	startup := v.duration("startup-timeout")
	m.Timeout, m.RaiseTimeout = *cmp.Or(timeout, new(5*time.Minute)), timeout == nil
	m.StartupTimeout, m.LearnStartup = *cmp.Or(startup, timeout, new(30*time.Minute)), startup == nil
	m.BusyTimeout = v.durationOr("busy-timeout", 2*time.Hour)
	m.PerRank, m.Observe = c.Bool("per-rank"), c.Bool("observe")
	m.Policy.MaxRestarts, m.Policy.Backoff = v.count("max-restarts", 3), v.duration("backoff")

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
	n.ProgressFiles, n.Checkpoints, n.Checks = v.globs("progress-file"), v.globs("checkpoint"), v.list("check")
	n.Restarts, n.SaveTimeout = !m.Observe, v.durationOr("save-timeout", 10*time.Minute)
	n.Name = cmp.Or(c.String("node-name"), cordon.NodeName())
	v.parse("node-name", cordon.CheckName)
	config.Cordon, config.OnCordon, config.OnIncident = cordonConfig(v, n.Command), c.String("on-cordon"), c.String("on-incident")
	if config.Rerun = c.String("job-id") != "" || cordon.Requeues() > 0; config.Rerun || cordon.SlurmJob() != "" {
		config.Ledger = cordon.Digest(os.Getenv("SLURM_ARRAY_TASK_ID"), os.Getenv("SLURM_PROCID"), n.Command)
	}
	config.Job, config.RefuseUnhealthyNode = config.Cordon.Job, !m.Observe && config.Cordon.Mode != cordon.Off && config.Cordon.MaxCordons > 0
	config.MetricsAddress, config.MetricsFile = v.address("metrics-listen"), c.String("metrics-file")
	config.Dir, config.Verbose = c.String("dir"), c.Bool("verbose")

	if v.err == nil && len(n.Command) == 0 {
		return config, errors.New("no command to run; try: stepwatch python train.py, or stepwatch --help")
	}
	return config, v.err
}

func cordonConfig(v *values, command []string) cordon.Config {
	config := cordon.Config{Mode: cordon.Avoid, For: v.durationOr("cordon-for", 24*time.Hour), MaxCordons: v.count("max-cordons", 3), Job: cordon.JobName(command)}
	v.parse("cordon", func(text string) error {
		if config.Mode = cordon.Mode(text); !slices.Contains([]cordon.Mode{cordon.Avoid, cordon.Drain, cordon.Off}, config.Mode) {
			return errors.New("use avoid, drain or off")
		}
		return nil
	})
	v.parse("job-id", func(text string) error {
		if config.Job = text; text == "" || len(text) > 80 {
			return errors.New("use 1 to 80 bytes")
		}
		return nil
	})
	return config
}
