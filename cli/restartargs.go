package cli

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/kballard/go-shellquote"

	"stepwatch/restart/cordon"
	"stepwatch/supervisor/node"
)

func readRestartArgs(flags *flagReader) node.RestartArgs {
	const name = "restart-args"
	args := node.RestartArgs{AddOnThisNode: true, IsRequeued: cordon.RequeueCount() > 0}
	flags.parse(name, func(text string) (err error) {
		args.Words, err = shellquote.Split(text)
		if leader := leaderOf(flags.context); leader != nil {
			args.AddOnThisNode = !slices.Equal(leader.Flags[name], []string{text})
		}
		return err
	})
	return args
}

// shellIgnoresExtraArgs recognises a command such as "bash -c SCRIPT", whose script would get a further word as its $0,
// or does not use its arguments.
func shellIgnoresExtraArgs(command []string) bool {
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
