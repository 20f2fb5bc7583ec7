package node

// This file finds the checkpoints that an attempt has left half written.

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"stepwatch/restart"
)

const (
	// maxHalfWritten bounds the checkpoints that one node names. A sharded model has a file for each rank.
	maxHalfWritten = 64
	// stepReportDelay is how long after a step the node may hear of it.
	stepReportDelay = 300 * time.Millisecond
)

// findHalfWritten lists what was being written when the attempt ended. It can block. foundBySearch is as in
// resumeEvidence.
func (a *Attempt) findHalfWritten(foundBySearch []restart.FoundCheckpoint) []restart.HalfWritten {
	lastStep := time.Unix(0, a.progress.lastStepNanos.Load()).Add(-stepReportDelay)
	var unfinished, rescued []string
	for _, client := range a.beats.clients() {
		unfinished = append(unfinished, client.Writing)
	}
	// A job that has trained on after a write was done with that write, whatever it looks like.
	for _, path := range a.suspectedPaths(foundBySearch) {
		if suspect, err := statCheckpoint(path); err == nil && suspect.Modified.After(lastStep) {
			unfinished = append(unfinished, path)
		}
	}
	if a.beats != nil {
		rescued = rescuedCheckpoints(a.journalPath())
	}

	var halfWritten []restart.HalfWritten
	for _, path := range unfinished {
		if path == "" || len(halfWritten) == maxHalfWritten {
			continue
		}
		if !hasOlderVersionBeside(path, lastStep) {
			path = restart.CheckpointRoot(path)
		}
		checkpoint, err := statCheckpoint(path)
		if err != nil || slices.Contains(rescued, restart.CheckpointRoot(checkpoint.Path)) {
			continue
		}
		isNew := !slices.ContainsFunc(halfWritten, checkpoint.HasSamePath)
		if isNew && restart.HoldsOneCheckpoint(checkpoint.Path, namesIn(checkpoint.Path)) {
			halfWritten = append(halfWritten, checkpoint)
		}
	}
	return halfWritten
}

// suspectedPaths lists the checkpoints that were open at the kill, whose save has failed, or that lack some files.
func (a *Attempt) suspectedPaths(foundBySearch []restart.FoundCheckpoint) []string {
	var suspects, lastWritten []string
	if open := a.terminator.openCheckpoints.Load(); open != nil {
		suspects = slices.Clone(*open)
	}
	for _, client := range a.beats.clients() {
		suspects = append(suspects, client.FailedWrite)
		lastWritten = append(lastWritten, client.LastWritten)
	}
	found := slices.Concat(foundBySearch, globCheckpoints(a.config.Checkpoints))
	if newest := newestCheckpoint(found); newest.Modified.After(a.progress.launched) {
		lastWritten = append(lastWritten, newest.Path)
	}
	for _, path := range slices.Compact(slices.Sorted(slices.Values(lastWritten))) {
		if folder := restart.CheckpointRoot(path); path != "" && lacksStateFiles(folder) {
			suspects = append(suspects, folder)
		}
	}
	return slices.DeleteFunc(suspects, func(path string) bool { return path == "" })
}

// hasOlderVersionBeside recognises a file such as step_1/model_20.pt, whose folder holds earlier checkpoints too.
func hasOlderVersionBeside(path string, lastStep time.Time) bool {
	return slices.ContainsFunc(firstEntries(filepath.Dir(path)), func(entry fs.DirEntry) bool {
		if !restart.DiffersOnlyInNumbers(entry.Name(), filepath.Base(path)) {
			return false
		}
		info, err := entry.Info()
		return err == nil && info.ModTime().Before(lastStep)
	})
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
