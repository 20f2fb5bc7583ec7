package node

import (
	"fmt"
	"path/filepath"
	"strings"

	"stepwatch/internal/envlist"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/supervisor/heartbeat"
)

// isHelperOfClient reports whether a client has started a process with its own sys.path for PYTHONPATH, as
// torch.compile starts its workers. The hook takes its folder off sys.path, so such a helper lacks the hook, but the
// training has it.
func isHelperOfClient(p *surveyedProcess) bool {
	pythonPath, _ := envlist.Lookup(p.Environ, "PYTHONPATH")
	return isInPrivateFolder(pythonPath) && p.hasAncestor((*surveyedProcess).isClient)
}

// missingHookWarning tells the user why a process that has loaded a framework lacks the hook, and what to do about it.
func (a *Attempt) missingHookWarning(program inspect.Program) string {
	const (
		pipInstall = "install stepwatch with pip in that Python's environment"
		moveInside = "put stepwatch inside the wrapper or container, directly before the training command"
	)
	socket, hasSocket := envlist.Lookup(program.Environ, heartbeat.SocketVariable)
	pythonPath, _ := envlist.Lookup(program.Environ, "PYTHONPATH")
	hasOurPath := hasSocket && strings.Contains(pythonPath, filepath.Dir(socket))
	flags := interpreterFlags(program.Args)

	var reason, remedy string
	switch {
	case launcher.InApptainer(program.Environ) && !hasOurPath && a.imageLacksShell():
		reason = "its image has no /bin/sh"
		remedy = moveInside
	case launcher.InApptainer(program.Environ) && !hasSocket:
		reason = "its container did not receive stepwatch's variables"
		remedy = "put stepwatch directly before apptainer or singularity, or inside the container"
	case !hasSocket:
		reason = "a wrapper or a container has cleared its environment"
		remedy = moveInside
	case strings.Contains(flags, "S"):
		reason = "Python runs with -S"
		remedy = "leave that option out"
	case strings.ContainsAny(flags, "IE"):
		reason = "Python ignores PYTHONPATH under -I and -E"
		remedy = pipInstall
	case !hasOurPath && a.leftPythonPathUnset:
		reason = "the script has a default for PYTHONPATH, which stepwatch must not override"
		remedy = pipInstall + ", or set PYTHONPATH before you call stepwatch"
	case !hasOurPath && launcher.InApptainer(program.Environ):
		reason = "its container, or a script in it, has replaced PYTHONPATH"
		remedy = pipInstall + ", or put stepwatch directly before the training command"
	case !hasOurPath:
		reason = "PYTHONPATH has been replaced"
		remedy = "keep the old value, as in PYTHONPATH=src:$PYTHONPATH, or " + pipInstall
	default:
		reason = "it cannot see " + filepath.Dir(socket) + ", or its Python is older than 3.9"
		remedy = moveInside + ", or use a newer Python"
	}
	const format = "%s (pid %d) has loaded %s without stepwatch's hook, because %s. " +
		"Its steps and checkpoints can only be guessed from outside; %s"
	return fmt.Sprintf(format, program.Process.Name, program.Process.PID, program.Framework(), reason, remedy)
}

// interpreterFlags returns the letters of the options with which a Python was started.
func interpreterFlags(args []string) (letters string) {
	for i := 1; i < len(args) && strings.HasPrefix(args[i], "-"); i++ {
		option := args[i][1:]
		valueAt := strings.IndexAny(option, "cmWX-")
		if valueAt < 0 {
			letters += option
			continue
		}
		letters += option[:valueAt]
		switch option[valueAt:] {
		case "W", "X": // The value is the next argument.
			i++
		case "c", "m":
			return letters
		}
	}
	return letters
}
