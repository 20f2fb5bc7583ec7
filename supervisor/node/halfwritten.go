package node

// This file finds the checkpoints that an attempt has left half written, and moves them aside.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"stepwatch/restart"
)

// maxHalfWritten bounds the checkpoints that one node names. A sharded model has a file for each rank.
const maxHalfWritten = 64

// findHalfWritten lists what was being written when the attempt ended. It can block. foldersToSearch is as in
// resumeEvidence.
func (a *Attempt) findHalfWritten(foldersToSearch []string) []restart.HalfWritten {
	var unfinished, lastWritten []string
	if open := a.terminator.openCheckpoints.Load(); open != nil {
		unfinished = slices.Clone(*open)
	}
	for _, client := range a.beats.clients() {
		unfinished = append(unfinished, client.Writing)
		lastWritten = append(lastWritten, client.LastWritten)
	}
	found := append(searchCheckpoints(foldersToSearch), globCheckpoints(a.config.Checkpoints)...)
	if newest := newestCheckpoint(found); newest.Modified.After(a.progress.launched) {
		lastWritten = append(lastWritten, newest.Path)
	}
	// The attempt may also have ended between two files of one checkpoint.
	for _, path := range slices.Compact(slices.Sorted(slices.Values(lastWritten))) {
		if path != "" && lacksStateFiles(restart.WholeCheckpoint(path)) {
			unfinished = append(unfinished, path)
		}
	}

	var halfWritten []restart.HalfWritten
	for _, path := range unfinished {
		if path == "" || len(halfWritten) == maxHalfWritten {
			continue
		}
		checkpoint, err := measure(restart.WholeCheckpoint(path))
		if err == nil && !slices.ContainsFunc(halfWritten, checkpoint.HasSamePath) {
			halfWritten = append(halfWritten, checkpoint)
		}
	}
	return halfWritten
}

func lacksStateFiles(folder string) bool {
	parent := filepath.Dir(folder)
	previous := restart.PreviousCheckpointFolder(filepath.Base(folder), namesIn(parent))
	return previous != "" && restart.LacksStateFiles(namesIn(folder), namesIn(filepath.Join(parent, previous)))
}

func namesIn(folder string) []string {
	var names []string
	for _, entry := range firstEntries(folder) {
		names = append(names, entry.Name())
	}
	return names
}

// measure describes a regular file or a folder, under the path that has no links.
func measure(path string) (restart.HalfWritten, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return restart.HalfWritten{}, err
	}
	checkpoint := restart.HalfWritten{Path: path}
	err = filepath.WalkDir(path, func(current string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if current == path && !entry.IsDir() && !entry.Type().IsRegular() {
			return errors.New("it is neither a file nor a folder")
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		checkpoint.Size += info.Size()
		if info.ModTime().After(checkpoint.Modified) {
			checkpoint.Modified = info.ModTime()
		}
		return nil
	})
	return checkpoint, err
}

// SetAside moves a half-written checkpoint out of the way of a resume, and returns its new path. It can block.
func SetAside(checkpoint restart.HalfWritten) (newPath string, err error) {
	current, err := measure(checkpoint.Path)
	if err == nil && (current.Size != checkpoint.Size || !current.Modified.Equal(checkpoint.Modified)) {
		err = errors.New("it has been written to since")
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
// beside that folder, unless that would be outside the job's working directory or on another file system.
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
		if err = os.Rename(path, newPath); err == nil {
			return newPath, nil
		}
		_ = os.Remove(aside)
	}
	return "", err
}
