package node

// This file is the program that runs when a job's script calls the shim in the place of Apptainer.

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/launcher"
)

// init takes the process over if it has been started as a shim.
func init() {
	if !launcher.IsApptainer(os.Args[0]) {
		return
	}
	isShimFolder := func(dir string) bool { return filepath.Base(dir) == shimFolderName && isInPrivateFolder(dir) }
	path := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), isShimFolder)
	_ = os.Setenv("PATH", strings.Join(path, ":"))

	args := append([]string{filepath.Base(os.Args[0])}, os.Args[1:]...)
	if launcher.ApptainerMayRunPython(args, os.Environ()) && !isStartedByPython() {
		args = rewriteApptainerCommand(args, os.Environ(), readScripts(args))
	}
	fmt.Fprintln(os.Stderr, "stepwatch:", proc.Exec(args))
	os.Exit(exitCannotLaunch)
}

// isStartedByPython reports whether a Python program of the job, other than torchrun, has started this process. Its
// container may be a sandbox for code that a model has written, and must stay as it is.
func isStartedByPython() bool {
	for _, pid := range proc.Ancestors(os.Getpid()) {
		ancestor, _ := proc.Find(pid)
		if ancestor.Name == proc.KeeperName {
			break
		}
		if isPython(procfs.Process(pid).Exe()) && !launcher.IsTorchrun(ancestor.Name) {
			return true
		}
	}
	return false
}
