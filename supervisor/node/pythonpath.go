package node

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/clients"
	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
)

// hookVariable tells a stepwatch package that pip has installed to load the hook, whatever has become of PYTHONPATH.
const hookVariable = "STEPWATCH_HOOK"

var (
	// defaultValue matches ${PYTHONPATH:-src} and its kin, but not ${PYTHONPATH:-}, which only satisfies "set -u".
	defaultValue = lazy.Compile(`(?m)^[^#\n]*\$\{PYTHONPATH:?[-=](?:(?:""|'')?[^}"']|["'][^"'])`)
	// testForEmpty matches [ -z "$PYTHONPATH" ], and extension matches the other branch that such a test often has.
	testForEmpty = lazy.Compile(`(?m)^[^#\n]*-z +"?\$\{?PYTHONPATH\b`)
	extension    = lazy.Compile(`PYTHONPATH=\S*\$\{?PYTHONPATH\b`)
)

// offerPythonClient makes the job's Python find the stepwatch package, and load the hook if that is wanted.
func (a *Attempt) offerPythonClient(job *proc.Job) {
	if a.config.Inject {
		job.Env = withVariable(job.Env, hookVariable, "on")
	}
	// The entries of an outer stepwatch are left out, since its hook would count everything a second time.
	users := slices.DeleteFunc(filepath.SplitList(os.Getenv("PYTHONPATH")), isInPrivateFolder)
	if len(users) == 0 && hasDefaultForPythonPath(job.Argv) {
		job.Env = withoutVariable(job.Env, "PYTHONPATH")
		a.leftPythonPathUnset = true
		return
	}
	ours := clients.PythonPath(a.folder.inner, a.config.Inject)
	job.Env = withVariable(job.Env, "PYTHONPATH", strings.Join(slices.Concat(ours, users), ":"))
}

// isInPrivateFolder reports whether a path leads into the private folder of any stepwatch, here or on another node.
func isInPrivateFolder(path string) bool { return strings.Contains(path, "/"+folderPrefix) }

// hasDefaultForPythonPath reports whether a command runs a shell script that gives PYTHONPATH a value only if it has
// none. Setting the variable would take that value from the job.
func hasDefaultForPythonPath(argv []string) bool {
	return slices.ContainsFunc(proc.ShellScriptsOf(argv), func(script string) bool {
		return defaultValue.Matches(script) || testForEmpty.Matches(script) && !extension.Matches(script)
	})
}
