package node

// This file gets the socket and the hook into the containers that a job starts with Apptainer or Singularity.
//
// A command that is itself "apptainer exec" is rewritten at the launch. For a script, the folder has a shim: a link to
// stepwatch under Apptainer's name, which comes first on the script's PATH. The shim rewrites its own command line, and
// executes the real program. Unlike Apptainer's variables, a shim has no effect on other nodes or on later jobs, where
// the folder does not exist.

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/clients"
	"stepwatch/internal/envlist"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/supervisor/heartbeat"
)

const (
	// shimFolderName is the folder of the shims, within the private folder.
	shimFolderName = "shims"
	// NoShellVariable tells an inner agent, which lasts for one attempt only, that the job's image has no shell.
	NoShellVariable = "STEPWATCH_IMAGE_LACKS_SHELL"
)

// variablesForContainers are the variables that the hook and the job's script may read.
var variablesForContainers = []string{
	heartbeat.SocketVariable, hookVariable, holdErrorVariable, rescueVariable,
	"STEPWATCH_ATTEMPT", "STEPWATCH_RESTARTS", "STEPWATCH_COLLECTIVE_TIMEOUT",
}

// injectIntoApptainer prepares a job that may start a container, and reports whether it has changed anything.
func (a *Attempt) injectIntoApptainer(job *proc.Job) (changed bool) {
	switch {
	case a.beats == nil || !a.folder.hasPython() || !a.config.Inject || a.imageLacksShell():
		return false
	case launcher.IsApptainer(job.Argv[0]):
		job.Argv = rewriteApptainerCommand(job.Argv, job.Env, a.scripts)
		return true
	case a.config.StartsRemoteTasks: // A launcher may send the shim's full path to a node that lacks the shim.
		return false
	case a.config.OnlyLaunches || isPython(job.Argv[0]):
		return false
	}
	shims := filepath.Join(a.folder.inner, shimFolderName)
	self, _ := os.Executable()
	for _, name := range launcher.ApptainerNames() {
		// A script that asks which of the two is installed must get the true answer.
		isInstalled := func() bool { return proc.IsOnPath(name) }
		if strings.Contains(a.scripts, name) && guard.WithTimeout(launchReadTimeout, false, isInstalled) {
			_ = os.MkdirAll(shims, 0o700) // If this fails, so does the link.
			err := os.Symlink(self, filepath.Join(shims, name))
			changed = changed || err == nil
		}
	}
	if changed {
		job.Env = withVariable(job.Env, "PATH", shims+":"+os.Getenv("PATH"))
	}
	return changed
}

// rewriteApptainerCommand rewrites a command line for the attempt whose variables are in environ. scripts is the
// result of readScripts for that line.
func rewriteApptainerCommand(args, environ []string, scripts string) []string {
	socket, isSet := envlist.Lookup(environ, heartbeat.SocketVariable)
	if _, err := os.Stat(filepath.Dir(socket)); err != nil || !isSet {
		return args
	}
	needs := launcher.ContainerNeeds{Folder: filepath.Dir(socket)}
	for _, name := range variablesForContainers {
		if value, found := envlist.Lookup(environ, name); found {
			needs.Variables = append(needs.Variables, name+"="+value)
		}
	}
	if entries, isKnown := defaultPythonPath(scripts); isKnown {
		needs.DefaultPythonPath = entries
		needs.PythonPath = clients.PythonPath(needs.Folder, true)
	}
	return launcher.ThroughApptainer(args, environ, needs)
}

func isPython(program string) bool { return strings.HasPrefix(filepath.Base(program), "python") }

// imageLacksShell reports whether an earlier attempt has shown that the job's image has no shell. A node remembers that
// in its history. An inner agent lasts for one attempt only, so it tells the leader in its ExitEvidence, and the leader
// tells the next attempt's agents in NoShellVariable.
func (a *Attempt) imageLacksShell() bool {
	return a.history.imageLacksShell.Load() || os.Getenv(NoShellVariable) != ""
}

// noteImageWithoutShell reports whether the attempt has failed because its image lacks the shell that stepwatch has put
// before the job. Later attempts then leave the command as it is.
func (a *Attempt) noteImageWithoutShell() bool {
	lacksShell := a.injectsIntoApptainer && slices.ContainsFunc(a.Output(), launcher.ReportsImageWithoutShell)
	if lacksShell {
		a.history.imageLacksShell.Store(true)
	}
	return lacksShell
}
