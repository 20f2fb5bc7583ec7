package cli

import (
	"errors"
	"fmt"
	"os"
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
		Usage:     "run a command, and restart it if it hangs or crashes",
		UsageText: "stepwatch [run] [flags] [--] COMMAND...",
		Description: "For example: stepwatch --timeout 10min --checkpoint 'out/*.pt' python train.py\n" +
			`A TIME is 90s, 10min, "2 hours", 1d or 01:30:00, and 0 switches a timeout off.` + "\n" +
			"Each flag is also a key of the config file, and a variable: --kill-after is STEPWATCH_KILL_AFTER.",
		Flags:  runFlags(),
		Action: run,
	}
}

func runFlags() []cli.Flag {
	const (
		stalls    flagCategory = "When a job counts as hung:"
		actions   flagCategory = "What stepwatch does about it:"
		saving    flagCategory = "Saving a checkpoint first:"
		progress  flagCategory = "What counts as progress:"
		telling   flagCategory = "Being told:"
		reporting flagCategory = "Settings, records and metrics:"
		badNodes  flagCategory = "Keeping jobs off bad nodes (a cordon):"
		manyNodes flagCategory = "Many nodes, where stepwatch is not in front of srun:"
	)
	return []cli.Flag{
		stalls.value("timeout", "auto: 5m, or more", "act when the job has been idle without a step for `TIME`"),
		stalls.value("startup-timeout", "30m, or --timeout", "before the first step, use `TIME` instead of --timeout"),
		stalls.value("busy-timeout", "2h", "act when the job has been working without a step for `TIME`"),
		stalls.toggle("per-rank", "act on a single idle rank, even while the other ranks make steps"),

		actions.toggle("observe", "only report: never kill, restart or cordon"),
		actions.value("max-restarts", "3", "stop after `N` restarts in a row that bring no progress"),
		actions.value("backoff", "0, then growing", "wait for `TIME` before each restart"),
		actions.value("kill-after", "5s", "give the job `TIME` to exit after SIGTERM, and then send SIGKILL"),
		actions.value("reap-timeout", "60s", "blame the node if a process outlives SIGKILL by `TIME`"),
		actions.toggle("warm-restart", "restart faster, from a Python that has already imported the job's libraries"),
		actions.toggle("extend-timeouts", "raise PyTorch's timeouts for collectives above --busy-timeout"),
		actions.toggle("no-kernel-dump", "do not use CUDA's core dump to name a stuck GPU kernel"),
		probeTimeoutFlag(actions),
		rulesFlag(actions),

		saving.toggle("rescue", "before a kill, have Lightning or Hugging Face's Trainer save from a healthy rank"),
		saving.value("save-timeout", "10m", "wait at most `TIME` for a rescue, or for a checkpoint being written"),
		saving.value("requeue-before", "", "have the job save `TIME` before Slurm's time limit, and requeue it"),
		saving.value("save-signal", "USR1", "send `SIGNAL` to ask the job to save before its time limit"),
		saving.value("restart-args", "", "add `WORDS` to the command at each restart and requeue"),

		progress.value("progress-regex", "", "count lines that match `REGEX` as steps; its group is the step number"),
		progress.repeatable("progress-file", "count each change of a file that matches `GLOB` as a step"),
		progress.repeatable("checkpoint", "treat files that match `GLOB` as checkpoints; a new one is progress"),
		progress.toggle("no-inject", "do not load the hook that counts steps into the job's Python"),
		progress.toggle("no-capture", "do not read the job's output; the job gets stepwatch's stdout and stderr"),

		telling.value("on-exit", "", "run `CMD` when the run ends, whatever the outcome"),
		telling.value("on-incident", "", "run `CMD` after each hang or crash"),
		telling.value("on-warning", "", "run `CMD` at each warning that needs your attention"),
		telling.value("on-cordon", "", "run `CMD` when a node is cordoned"),

		configFlag(reporting),
		reporting.value("dir", "", "keep the record of the run in `DIR`"),
		reporting.value("collect", "", "before a kill, run `CMD` for each rank at fault, with STEPWATCH_PID set"),
		reporting.value("metrics-listen", "", "serve Prometheus metrics at `HOST:PORT`"),
		reporting.value("metrics-file", "", "keep Prometheus metrics in `FILE`"),
		reporting.toggle("verbose", "log each inspection of the job, and each decision"),

		checkFlag(badNodes),
		badNodes.value("cordon", "avoid", "the `MODE` for a bad node: avoid it, also drain it, or off"),
		badNodes.value("cordon-for", "24h", "keep a bad node on your list for `TIME`"),
		badNodes.value("max-cordons", "3", "let one job cordon at most `N` nodes, across its requeues"),
		badNodes.value("node-name", "", "the `NAME` by which the scheduler knows this node"),
		badNodes.value("job-id", "", "a `NAME` for the job that stays the same when the job is run again"),

		manyNodes.value("nodes", "srun's tasks", "this stepwatch is one of `N` that restart together"),
		manyNodes.value("node-rank", "$JOB_COMPLETION_INDEX", "its number `N` among them; number 0 is the leader"),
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
	if unitCalled(strings.ToLower(command[0])) != 0 && !proc.IsOnPath(command[0]) {
		return fmt.Errorf(`%q is not a command; put a duration with a space in quotes, as in "2 hours"`, command[0])
	}
	return nil
}
