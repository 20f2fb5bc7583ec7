package node

// This file undoes what a failed rescue has done to files. The rank's side is journal.py.

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"stepwatch/restart"
)

// journalName is the journal's name in the private folder. The file's existence also tells the job's processes that
// they must wait for a rescue after a failure.
const journalName = "rescue-journal"

// journalEntry announces one operation, which the rank may not have carried out.
type journalEntry struct {
	// Action is "created" for a new Path, "kept" if the file at Path is also at To, "renamed", or "done".
	Action string `json:"action"`
	Path   string `json:"path"`
	To     string `json:"to"`
}

func (a *Attempt) journalPath() string { return filepath.Join(a.folder.inner, journalName) }

// readJournal also reports whether the rescue has been completed.
func readJournal(path string) (entries []journalEntry, isDone bool, err error) {
	text, err := os.ReadFile(path)
	for line := range bytes.Lines(text) {
		var entry journalEntry
		// A rank that is killed in the middle of a line has not begun that line's operation.
		if json.Unmarshal(line, &entry) == nil {
			entries = append(entries, entry)
			isDone = entry.Action == "done"
		}
	}
	return entries, isDone, err
}

// rescuedCheckpoints lists what a completed rescue has written. A stuck rank may have been writing the same paths.
func rescuedCheckpoints(journalPath string) []string {
	entries, isDone, _ := readJournal(journalPath)
	if !isDone {
		return nil
	}
	var paths []string
	for _, entry := range entries {
		paths = append(paths, restart.CheckpointRoot(entry.Path), restart.CheckpointRoot(entry.To))
	}
	return paths
}

// undoRescue goes backwards through a journal, and empties it. It only ever removes what the rescue itself has written.
func undoRescue(journalPath string) error {
	entries, isDone, err := readJournal(journalPath)
	if err != nil || isDone {
		return err
	}
	var problems []error
	for _, entry := range slices.Backward(entries) {
		problems = append(problems, entry.undo())
	}
	return errors.Join(append(problems, os.Truncate(journalPath, 0))...)
}

func (e journalEntry) undo() error {
	switch {
	case e.Action == "created":
		// A folder that is not empty by now has files that native code, or another process, has put there.
		if os.Remove(e.Path) != nil && exists(e.Path) {
			_, err := moveAside(e.Path)
			return err
		}
	case e.Action == "kept" && exists(e.To):
		// Renaming does nothing if both names still belong to one file, so the second name may be left over.
		if err := unix.Rename(e.To, e.Path); err != nil {
			return &os.LinkError{Op: "rename", Old: e.To, New: e.Path, Err: err}
		}
		_ = os.Remove(e.To)
	case e.Action == "renamed" && exists(e.To) && !exists(e.Path):
		return os.Rename(e.To, e.Path)
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
