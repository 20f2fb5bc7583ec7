// Package clients holds the code that runs inside a job, and installs the Python part for an attempt.
package clients

import (
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

//go:embed python/inject/*.py python/stepwatch/*.py python/stepwatch/py.typed
var python embed.FS

// InstallPython writes the stepwatch package and the hook into dir, and returns the entries for
// PYTHONPATH. Without inject, the package can be imported but nothing runs by itself.
func InstallPython(dir string, inject bool) ([]string, error) {
	files, err := fs.Sub(python, "python")
	root := filepath.Join(dir, "python")
	if err == nil {
		err = os.CopyFS(root, files)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot write the Python hook: %w", err)
	}
	if !inject {
		return []string{root}, nil
	}
	return []string{filepath.Join(root, "inject"), root}, nil
}
