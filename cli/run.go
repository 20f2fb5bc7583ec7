package cli

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/coredump"
	"stepwatch/supervisor"
	"stepwatch/supervisor/cluster"
)

const runCommandName = "run"

func runCommand() *cli.Command {
	return &cli.Command{
		Name:      runCommandName,
		Usage:     "supervise a command; the word run may be left out",
		UsageText: "stepwatch [run] [flags] [--] COMMAND...",
		Description: "A TIME is 90, 90s, 1.5h or 01:30:00, and 0 switches it off. " +
			"--kill-after is also STEPWATCH_KILL_AFTER, and so on.\n" +
			"For example: stepwatch --timeout 10m --checkpoint 'out/*.pt' python train.py",
		Flags:  runFlags(),
		Action: run,
	}
}

func runFlags() []cli.Flag {
	const (
		stalls    flagCategory = "When it is a stall"
		actions   flagCategory = "What is done"
		saving    flagCategory = "Losing no work"
		progress  flagCategory = "What is progress"
		reporting flagCategory = "Reporting"
		badNodes  flagCategory = "Bad nodes"
		manyNodes flagCategory = "Many nodes"
	)
	return []cli.Flag{
		stalls.value("timeout", "auto: 5m, or more", "the longest `TIME` idle with no progress"),
		stalls.value("startup-timeout", "30m, or --timeout", "like --timeout, but the `TIME` before the first step"),
		stalls.value("busy-timeout", "2h", "the longest `TIME` with no progress while visibly working"),
		stalls.toggle("per-rank", "one silent, idle rank is a stall even while others advance"),

		actions.value("max-restarts", "3", "stop after `N` restarts that bring no progress"),
		actions.value("backoff", "0, then growing", "the `TIME` to wait before a restart"),
		actions.value("kill-after", "5s", "the `TIME` from stepwatch's TERM to its KILL"),
		actions.value("reap-timeout", "60s", "the `TIME` after KILL at which a process is a survivor"),
		actions.toggle("warm-restart", "restart from a standby that has already imported the job's libraries"),
		actions.toggle("observe", "diagnose and report, but never kill, restart or cordon"),
		actions.toggle("extend-timeouts", "raise PyTorch's timeouts for collectives above --busy-timeout"),
		actions.toggle("no-kernel-dump", "do not use CUDA's core dump to name a stuck GPU kernel"),
		probeTimeoutFlag(actions),
		rulesFlag(actions),

		saving.toggle("rescue", "before a kill, have Lightning or Hugging Face's Trainer save in a healthy rank"),
		saving.value("save-timeout", "10m", "the longest `TIME` to wait for a rescue or for a growing checkpoint"),
		saving.value("requeue-before", "", "save and requeue the job `TIME` before Slurm's time limit"),
		saving.value("save-signal", "USR1", "the `SIGNAL` that asks the job to save before its time limit"),
		saving.value("restart-args", "", "append `WORDS` to the command at each restart and requeue"),

		progress.value("progress-regex", "", "lines that match `REGEX` are steps; its group is the counter"),
		progress.repeatable("progress-file", "a change of a file that matches `GLOB` is a step"),
		progress.repeatable("checkpoint", "a new file that matches `GLOB` renews the restart budget"),
		progress.toggle("no-inject", "do not hook into Python"),
		progress.toggle("no-capture", "give the job stepwatch's own stdout and stderr, and do not read them"),

		reporting.value("dir", "", "keep the record in `DIR`"),
		reporting.value("collect", "", "run `CMD` for each culprit before the kill, with STEPWATCH_PID set"),
		reporting.value("on-exit", "", "run `CMD` when the run ends, whatever its outcome"),
		reporting.value("on-incident", "", "run `CMD` after each hang or crash"),
		reporting.value("on-warning", "", "run `CMD` at each warning that calls for a person"),
		configFlag(reporting),
		reporting.value("metrics-listen", "", "serve Prometheus metrics at `HOST:PORT`"),
		reporting.value("metrics-file", "", "keep Prometheus metrics in `FILE`"),
		reporting.toggle("verbose", "log each look at the job, and each decision"),

		checkFlag(badNodes),
		badNodes.value("cordon", "avoid", "the `MODE`: avoid the node, also drain it, or off"),
		badNodes.value("cordon-for", "24h", "the `TIME` for which a node stays on your list"),
		badNodes.value("max-cordons", "3", "one job cordons at most `N` nodes, across requeues"),
		badNodes.value("on-cordon", "", "run `CMD` at a cordon, with STEPWATCH_NODE set"),
		badNodes.value("node-name", "", "the `NAME` by which the scheduler knows this node"),
		badNodes.value("job-id", "", "a `NAME` that stays the same when the job is run again"),

		manyNodes.value("nodes", "srun's tasks", "this is one of `N` that restart together"),
		manyNodes.value("node-rank", "$JOB_COMPLETION_INDEX", "its number `N` among them; 0 leads"),
		manyNodes.value("leader", "", "the `HOST:PORT` at which the leader listens"),
		&cli.BoolFlag{Name: cluster.AgentFlag, Hidden: true},
		&cli.StringFlag{Name: launcher.StandbyHostFlag, Hidden: true},
	}
}

func run(c *cli.Context) error {
	if key := c.String(launcher.StandbyHostFlag); key != "" {
		return cluster.OnlyHostStandby(key)
	}
	config, err := readRunConfig(c)
	if err != nil {
		return err
	}
	if err := checkCommand(c.Args().Slice()); err != nil {
		return err
	}
	for _, problem := range unknownVariables(os.Environ()) {
		config.Warnings = append(config.Warnings, "warning: "+problem)
	}
	if c.Bool(cluster.AgentFlag) && config.Cluster.Role.Outer == nil {
		// srun has not passed the leader's variables on, so this agent has no leader and only runs the command.
		return proc.Exec(config.Cluster.Node.Command)
	}
	coredump.UnsetInherited()
	proc.ReapOrphans()
	code := supervisor.Run(config)
	proc.DieIfInterrupted(code)
	return exitCode(code)
}

// checkCommand rejects a missing command, and the unit of a duration that has been taken for the command, as in
// "--timeout 2 hours python".
func checkCommand(command []string) error {
	if len(command) == 0 {
		return errors.New("no command to run; try: stepwatch python train.py, or stepwatch --help")
	}
	if unitCalled(strings.ToLower(command[0])) == 0 {
		return nil
	}
	if _, err := exec.LookPath(command[0]); err != nil {
		return fmt.Errorf(`%q is not a command; put a duration with a space in quotes, as in "2 hours"`, command[0])
	}
	return nil
}
