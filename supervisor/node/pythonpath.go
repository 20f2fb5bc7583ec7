package node

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/clients"
	"stepwatch/internal/proc"
)

// hookVariable tells a stepwatch package that pip has installed to load the hook, whatever has become of PYTHONPATH.
const hookVariable = "STEPWATCH_HOOK"

// offerPythonClient makes the job's Python find the stepwatch package, and load the hook if that is wanted.
func (a *Attempt) offerPythonClient(job *proc.Job) {
	if a.config.Inject {
		job.Env = withVariable(job.Env, hookVariable, "on")
	}
	// The entries of an outer stepwatch are left out, since its hook would count everything a second time.
	userEntries := slices.DeleteFunc(filepath.SplitList(os.Getenv("PYTHONPATH")), isInPrivateFolder)
	if len(userEntries) == 0 {
		var isKnown bool
		userEntries, isKnown = defaultPythonPath(a.scripts)
		if !isKnown {
			job.Env = withoutVariable(job.Env, "PYTHONPATH")
			a.leftPythonPathUnset = true
			return
		}
	}
	ours := clients.PythonPath(a.folder.inner, a.config.Inject)
	job.Env = withVariable(job.Env, "PYTHONPATH", strings.Join(slices.Concat(ours, userEntries), ":"))
}

// isInPrivateFolder reports whether a path leads into the private folder of any stepwatch, here or on another node.
func isInPrivateFolder(path string) bool { return strings.Contains(path, "/"+folderPrefix) }
