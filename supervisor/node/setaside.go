package node

// This file moves a half-written checkpoint to where a resume does not find it.

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stepwatch/restart"
)

// SetAside moves a half-written checkpoint out of the way of a resume, and returns its new path. It can block.
func SetAside(checkpoint restart.HalfWritten) (newPath string, err error) {
	current, err := statCheckpoint(checkpoint.Path)
	if err == nil && (current.Size != checkpoint.Size || !current.Modified.Equal(checkpoint.Modified)) {
		err = errors.New("it has changed since the attempt ended")
	}
	if err == nil {
		newPath, err = moveAside(checkpoint.Path)
	}
	if err != nil {
		return "", fmt.Errorf("cannot move %s aside: %w", checkpoint.Path, err)
	}
	return newPath, nil
}

// moveAside moves a file or a folder into a new hidden folder, and gives it a name that patterns for checkpoints miss.
//
// Scripts list the folder of their checkpoints, and take the newest entry or parse all names. So the new folder lies
// beside that folder, unless that folder is the working directory or the move fails.
func moveAside(path string) (newPath string, err error) {
	folder := filepath.Dir(path)
	parents := []string{filepath.Dir(folder), folder}
	if workingDir, _ := unix.Getwd(); folder == workingDir {
		parents = parents[1:]
	}
	for _, parent := range parents {
		var aside string
		aside, err = os.MkdirTemp(parent, ".stepwatch-aside-")
		if err != nil {
			continue
		}
		newPath = filepath.Join(aside, "half-written-"+filepath.Base(path)+".aside")
		err = os.Rename(path, newPath)
		if err == nil {
			return newPath, nil
		}
		_ = os.Remove(aside)
	}
	return "", err
}
