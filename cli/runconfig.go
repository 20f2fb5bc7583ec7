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
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

// readRunConfig turns the flags of "run", and what the scheduler's variables say, into the supervisor's settings.
func readRunConfig(c *cli.Context) (supervisor.Config, error) {
	if err := loadRunSettings(c); err != nil {
		return supervisor.Config{}, err
	}
	flags := &flagReader{context: c}
	role, err := readRole(flags)
	if err != nil {
		return supervisor.Config{}, err
	}
	limits := readMachineConfig(flags)
	local := readNodeConfig(flags, role)
	local.Rules, err = compileRules(c)
	if err != nil {
		return supervisor.Config{}, err
	}
	local.CollectiveTimeout = readCollectiveTimeout(flags, limits.BusyTimeout)
	limits.LeftoverTimeout = local.KillAfter
	cordons := readCordonConfig(flags, local.Command)

	config := supervisor.Config{
		Cluster: cluster.Config{
			Node:                local,
			Role:                role,
			Version:             version(),
			Job:                 cordons.Job,
			RefuseUnhealthyNode: !limits.Observe && cordons.Mode != cordon.Off && cordons.MaxCordons > 0,
			WarmRestart:         flags.toggleThatNeedsHook("warm-restart") && !limits.Observe,
			Flags:               flagsForAgents(c, local.Rules),
		},
		Machine:        limits,
		Cordon:         cordons,
		IsRerun:        c.String("job-id") != "" || cordon.RequeueCount() > 0,
		Commands:       readUserCommands(c),
		MetricsAddress: flags.address("metrics-listen"),
		MetricsFile:    c.String("metrics-file"),
		Dir:            c.String("dir"),
		Verbose:        c.Bool("verbose"),
	}
	readSavingFlags(flags, &config)
	if config.IsRerun || cordon.SlurmJobID() != "" { // Any Slurm job may be requeued later.
		config.BudgetName = cordon.Digest(os.Getenv("SLURM_ARRAY_TASK_ID"), os.Getenv("SLURM_PROCID"), local.Command)
	}
	return config, flags.err
}

func readUserCommands(c *cli.Context) supervisor.UserCommands {
	// One of these commands may start stepwatch, which would find the same command in its settings, and so on for ever.
	isNested := os.Getenv("STEPWATCH_EVENT") != "" && proc.RunsInUserCommand()
	read := func(name string) string {
		if isNested && sourceOf(c, name).kind != fromCommandLine {
			return ""
		}
		return c.String(name)
	}
	return supervisor.UserCommands{
		OnExit:     read("on-exit"),
		OnIncident: read("on-incident"),
		OnWarning:  read("on-warning"),
		OnCordon:   read("on-cordon"),
	}
}

func readMachineConfig(flags *flagReader) machine.Config {
	var timeout *time.Duration
	if flags.context.String("timeout") != "auto" {
		timeout = flags.duration("timeout")
	}
	startupTimeout := flags.duration("startup-timeout")
	return machine.Config{
		Timeout:        *cmp.Or(timeout, new(5*time.Minute)),
		RaiseTimeout:   timeout == nil,
		StartupTimeout: *cmp.Or(startupTimeout, timeout, new(30*time.Minute)),
		LearnStartup:   startupTimeout == nil,
		BusyTimeout:    flags.durationOr("busy-timeout", 2*time.Hour),
		PerRank:        flags.context.Bool("per-rank"),
		Observe:        flags.context.Bool("observe"),
		Policy: restart.Policy{
			MaxRestarts: flags.countOr("max-restarts", 3),
			Backoff:     flags.duration("backoff"),
		},
	}
}

func readNodeConfig(flags *flagReader, role cluster.Role) node.Config {
	c := flags.context
	config := node.Config{
		Name:          cmp.Or(c.String("node-name"), cordon.NodeName()),
		Rank:          role.Index,
		Command:       c.Args().Slice(),
		Inject:        !c.Bool("no-inject"),
		DumpKernels:   !c.Bool("no-kernel-dump"),
		Capture:       !c.Bool("no-capture"),
		Restarts:      !c.Bool("observe"),
		Collect:       c.String("collect"),
		Checks:        flags.list("check"),
		KillAfter:     flags.durationOr("kill-after", 5*time.Second),
		ReapTimeout:   flags.durationOr("reap-timeout", time.Minute),
		SaveTimeout:   flags.durationOr("save-timeout", 10*time.Minute),
		ProbeTimeout:  flags.probeTimeout(),
		ProgressFiles: flags.globs("progress-file"),
		Checkpoints:   flags.globs("checkpoint"),
	}
	config.ChecksRunInContainer = inheritsChecksInContainer(c)
	flags.parse("node-name", cordon.CheckNodeName)
	flags.parse("progress-regex", func(text string) (err error) {
		config.ProgressPattern, err = regexp.Compile(text)
		switch {
		case err != nil:
			return err
		case text == "":
			return errors.New("it would match every line")
		case !config.Capture:
			return errors.New("with --no-capture there is no output to match")
		}
		return nil
	})
	return config
}

// readCollectiveTimeout returns the time to which --extend-timeouts raises PyTorch's timeouts, or 0 without that flag.
func readCollectiveTimeout(flags *flagReader, busyTimeout time.Duration) time.Duration {
	const (
		// margin lets stepwatch act before PyTorch does.
		margin = 10 * time.Minute
		// unlimited stands in for no timeout, which PyTorch does not offer. The hook allows no more.
		unlimited = 24 * 24 * time.Hour
	)
	if !flags.toggleThatNeedsHook("extend-timeouts") {
		return 0
	}
	if busyTimeout == 0 {
		return unlimited
	}
	return busyTimeout + margin
}

func readCordonConfig(flags *flagReader, command []string) cordon.Config {
	config := cordon.Config{
		Mode:       cordon.Avoid,
		For:        flags.durationOr("cordon-for", 24*time.Hour),
		MaxCordons: flags.countOr("max-cordons", 3),
		Job:        cordon.JobName(command),
	}
	flags.parse("cordon", func(text string) error {
		config.Mode = cordon.Mode(text)
		if !slices.Contains([]cordon.Mode{cordon.Avoid, cordon.Drain, cordon.Off}, config.Mode) {
			return errors.New("use avoid, drain or off")
		}
		return nil
	})
	flags.parse("job-id", func(text string) error {
		config.Job = text
		if text == "" || len(text) > 80 { // The id becomes a part of a folder's name.
			return errors.New("use 1 to 80 bytes")
		}
		return nil
	})
	return config
}
