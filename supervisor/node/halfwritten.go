package node

// This file finds the checkpoints that an attempt has left half written.

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"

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
		if path != "" && lacksStateFiles(restart.CheckpointRoot(path)) {
			unfinished = append(unfinished, path)
		}
	}

	var rescued []string
	if a.beats != nil {
		rescued = rescuedCheckpoints(a.journalPath())
	}
	var halfWritten []restart.HalfWritten
	for _, path := range unfinished {
		if path == "" || len(halfWritten) == maxHalfWritten {
			continue
		}
		checkpoint, err := statCheckpoint(restart.CheckpointRoot(path))
		if err != nil || slices.Contains(rescued, checkpoint.Path) {
			continue
		}
		isNew := !slices.ContainsFunc(halfWritten, checkpoint.HasSamePath)
		if isNew && restart.HoldsOneCheckpoint(checkpoint.Path, namesIn(checkpoint.Path)) {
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

// statCheckpoint describes a regular file or a folder, under the path that has no links.
func statCheckpoint(path string) (restart.HalfWritten, error) {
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
