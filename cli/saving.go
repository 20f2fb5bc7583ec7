package cli

// This file reads the flags that keep a job from losing work.

import (
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/kballard/go-shellquote"
	"golang.org/x/sys/unix"

	"stepwatch/restart/cordon"
	"stepwatch/supervisor"
	"stepwatch/supervisor/node"
)

func readSavingFlags(flags *flagReader, config *supervisor.Config) {
	local := &config.Cluster.Node
	local.RescuesTrainers = flags.toggleThatNeedsHook("rescue") && local.Restarts

	config.RequeueBefore = flags.durationOr("requeue-before", 0)
	flags.parse("save-signal", func(text string) (err error) {
		config.SaveSignal, err = parseSaveSignal(text)
		return err
	})
	switch {
	case config.RequeueBefore == 0 && config.SaveSignal != 0:
		config.Warnings = append(config.Warnings, "warning: --save-signal does nothing without --requeue-before")
	case config.RequeueBefore > 0 && !local.Restarts:
		config.Warnings = append(config.Warnings, "warning: --requeue-before does nothing with --observe")
		config.RequeueBefore = 0
	case config.RequeueBefore > 0 && cordon.SlurmJobID() == "":
		config.Warnings = append(config.Warnings, "warning: --requeue-before does nothing outside a Slurm job")
		config.RequeueBefore = 0
	}
	local.SavesBeforeTimeLimit = config.RequeueBefore > 0

	local.RestartArgs = readRestartArgs(flags)
	if len(local.RestartArgs.Words) > 0 && dropsFurtherWords(local.Command) {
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

func readRestartArgs(flags *flagReader) node.RestartArgs {
	const name = "restart-args"
	args := node.RestartArgs{AreAdded: true, IsRequeued: cordon.RequeueCount() > 0}
	flags.parse(name, func(text string) (err error) {
		args.Words, err = shellquote.Split(text)
		if leader := leaderOf(flags.context); leader != nil {
			args.AreAdded = !slices.Equal(leader.Flags[name], []string{text})
		}
		return err
	})
	return args
}

// dropsFurtherWords recognises a command such as "bash -c SCRIPT", whose script would get a further word as its $0, or
// does not use its arguments.
func dropsFurtherWords(command []string) bool {
	for i := range len(command) - 2 {
		isShell := slices.Contains([]string{"sh", "bash", "dash", "zsh", "ksh"}, filepath.Base(command[i]))
		option := command[i+1]
		if isShell && strings.HasPrefix(option, "-") && strings.HasSuffix(option, "c") {
			script := command[i+2]
			usesArguments := strings.Contains(script, "$@") || strings.Contains(script, "$*") ||
				strings.Contains(script, "$1") || strings.Contains(script, "${")
			return !usesArguments || i+3 == len(command)
		}
	}
	return false
}
