// Package clients holds the code that runs inside a job: a C header, the Python package stepwatch, and the hook that
// makes Python load that package. The Go code embeds the Python files, and InstallPython writes them out.
package clients

import (
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed python/inject/*.py python/stepwatch/*.py python/stepwatch/py.typed
//go:embed python/stepwatch/_rescue/*.py python/_stepwatch_warm/*.py
var embedded embed.FS

// PythonPath returns the entries that PYTHONPATH needs for an installation in dir. Without inject, the job can import
// the stepwatch package, but the hook does not run.
func PythonPath(dir string, inject bool) []string {
	root := filepath.Join(dir, "python")
	if !inject {
		return []string{root}
	}
	return []string{filepath.Join(root, "inject"), root}
}

// PythonFiles lists the files of an installation, relative to its folder. Only --warm-restart needs all of them.
func PythonFiles(warmRestart bool) []string {
	names, _ := fs.Glob(embedded, "python/*/*.*")
	inSubpackages, _ := fs.Glob(embedded, "python/*/*/*")
	return slices.DeleteFunc(append(names, inSubpackages...), func(name string) bool {
		return !warmRestart && strings.HasPrefix(name, "python/_stepwatch_warm/")
	})
}

// InstallPython writes into dir whichever of the named PythonFiles are missing there.
func InstallPython(dir string, names []string) error {
	for _, name := range names {
		err := install(name, filepath.Join(dir, name))
		if err != nil {
			return fmt.Errorf("cannot write the Python hook: %w", err)
		}
	}
	return nil
}

// install writes a missing file whole or not at all, since a running job may import the file at any time.
func install(name, path string) error {
	_, err := os.Lstat(path)
	if err == nil {
		return nil
	}
	content, err := embedded.ReadFile(name)
	if err != nil {
		return err
	}
	err = os.MkdirAll(filepath.Dir(path), 0o755)
	if err != nil {
		return err
	}
	temporaryPath := path + ".new"
	err = os.WriteFile(temporaryPath, content, 0o644)
	if err != nil {
		return err
	}
	return os.Rename(temporaryPath, path)
}
