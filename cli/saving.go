package cli

// This file reads the flags that keep a job from losing work.

import (
	"errors"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"stepwatch/restart/cordon"
	"stepwatch/supervisor"
)

func readSavingFlags(flags *flagReader, config *supervisor.Config) {
	local := &config.Cluster.Node
	local.RescuesTrainers = flags.toggleThatNeedsHook("rescue") && local.Restarts

	config.RequeueBefore = flags.durationOr("requeue-before", 0)
	flags.parse("save-signal", func(text string) (err error) {
		config.SaveSignal, err = parseSaveSignal(text)
		return err
	})
	warnOfNoEffect := func(name, circumstance string) {
		// The config file serves all of a user's jobs, so a setting there need not fit this job.
		if sourceOf(flags.context, name).kind != fromConfigFile {
			config.Warnings = append(config.Warnings, "warning: --"+name+" does nothing "+circumstance)
		}
	}
	switch {
	case config.RequeueBefore == 0 && config.SaveSignal != 0:
		warnOfNoEffect("save-signal", "without --requeue-before")
	case config.RequeueBefore > 0 && !local.Restarts:
		warnOfNoEffect("requeue-before", "with --observe")
		config.RequeueBefore = 0
	case config.RequeueBefore > 0 && cordon.SlurmJobID() == "":
		warnOfNoEffect("requeue-before", "outside a Slurm job")
		config.RequeueBefore = 0
	}
	local.SavesBeforeTimeLimit = config.RequeueBefore > 0

	local.RestartArgs = readRestartArgs(flags)
	if len(local.RestartArgs.Words) > 0 && shellIgnoresExtraArgs(local.Command) {
		const warning = `warning: the shell's script will not see --restart-args; write: sh -c '... "$@"' sh`
		config.Warnings = append(config.Warnings, warning)
	}
}

// parseSaveSignal reads a signal such as USR1, SIGUSR1 or 10.
func parseSaveSignal(text string) (syscall.Signal, error) {
	sig := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG"))
	if number, err := strconv.Atoi(text); err == nil {
		sig = syscall.Signal(number)
	}
	if unix.SignalName(sig) == "" || sig == unix.SIGKILL || sig == unix.SIGSTOP {
		return 0, errors.New("name a signal that a program can handle, such as USR1 or TERM")
	}
	return sig, nil
}
