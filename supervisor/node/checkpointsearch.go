package node

// This file looks for a job's checkpoints on its file systems.

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stepwatch/probes/inspect"
	"stepwatch/restart"
)

// These bounds keep a search short on a file server, and in a folder that holds a data set.
const (
	maxCheckpointFolders = 16
	maxSearchDepth       = 6
	maxSearchedFolders   = 2000
	maxEntriesPerFolder  = 2000
	searchTimeout        = 3 * time.Second
)

// checkpointFoldersOf lists the paths below which a trainer may write checkpoints: its working directory, the absolute
// paths among its arguments, and the folders of the files that it is writing, such as its logs.
func checkpointFoldersOf(program inspect.Program) []string {
	folders := []string{program.WorkingDir}
	for _, arg := range program.Args[min(len(program.Args), 1):] {
		value := arg[strings.Index(arg, "=")+1:]
		switch {
		case filepath.IsAbs(value):
			folders = append(folders, value)
		case strings.HasPrefix(value, "../"):
			folders = append(folders, filepath.Join(program.WorkingDir, value))
		}
	}
	for _, file := range program.FilesBeingWritten {
		folders = append(folders, filepath.Dir(file.Path))
	}
	// Everybody's files are in these folders.
	shared := []string{"", "/", "/tmp", "/var/tmp", sharedMemoryDir}
	return slices.DeleteFunc(folders, func(folder string) bool { return slices.Contains(shared, folder) })
}

// findCheckpoints lists the files of the job's checkpoints, as far as they can be found. It can block.
func (a *Attempt) findCheckpoints() []restart.FoundCheckpoint {
	if len(a.config.Checkpoints) > 0 {
		return globCheckpoints(a.config.Checkpoints)
	}
	workingDir, _ := os.Getwd()
	folders := checkpointFoldersOf(inspect.Program{WorkingDir: workingDir, Args: a.config.Command})
	var found []restart.FoundCheckpoint
	for _, client := range a.beats.clients() {
		if info, err := os.Stat(client.LastWritten); err == nil { // The hook also knows of files with other names.
			found = append(found, restart.FoundCheckpoint{Path: client.LastWritten, Modified: info.ModTime()})
			folders = append(folders, filepath.Dir(restart.CheckpointRoot(client.LastWritten)))
		}
	}
	folders = append(folders, a.surveyor.checkpointFolders()...)
	return append(found, searchCheckpoints(slices.Compact(slices.Sorted(slices.Values(folders))))...)
}

// globCheckpoints lists the files that match the patterns of --checkpoint, or lie in a folder that does.
func globCheckpoints(patterns []string) []restart.FoundCheckpoint {
	var found []restart.FoundCheckpoint
	for _, pattern := range resolvePatterns(patterns) {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			files := []string{path}
			for _, name := range namesIn(path) {
				files = append(files, filepath.Join(path, name))
			}
			for _, file := range files {
				if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() {
					found = append(found, restart.FoundCheckpoint{Path: file, Modified: info.ModTime()})
				}
			}
		}
	}
	return found
}

// newestCheckpoint returns the zero value for an empty list.
func newestCheckpoint(found []restart.FoundCheckpoint) restart.FoundCheckpoint {
	var newest restart.FoundCheckpoint
	for _, file := range found {
		if file.Modified.After(newest.Modified) {
			newest = file
		}
	}
	return newest
}

// searchCheckpoints lists the files below some folders that are named like checkpoints. It searches the shallow folders
// first, and can block.
func searchCheckpoints(roots []string) []restart.FoundCheckpoint {
	type folder struct {
		path string
		// relative is the path from the root's own name on.
		relative string
	}
	var queue []folder
	for _, root := range roots {
		queue = append(queue, folder{path: root, relative: filepath.Base(root)})
	}
	var found []restart.FoundCheckpoint
	deadline := time.Now().Add(searchTimeout)
	for i := 0; i < min(len(queue), maxSearchedFolders) && time.Now().Before(deadline); i++ {
		for _, entry := range firstEntries(queue[i].path) {
			child := folder{filepath.Join(queue[i].path, entry.Name()), filepath.Join(queue[i].relative, entry.Name())}
			mayBeFolder := entry.IsDir() || entry.Type() == os.ModeSymlink // Outputs are often a link to scratch space.
			switch {
			case holdsNoCheckpoints(entry.Name()):
			case mayBeFolder && strings.Count(child.relative, "/") <= maxSearchDepth:
				queue = append(queue, child)
			case entry.Type().IsRegular() && restart.IsNamedLikeCheckpoint(child.relative):
				if info, err := entry.Info(); err == nil && info.Size() > 0 {
					found = append(found, restart.FoundCheckpoint{Path: child.path, Modified: info.ModTime()})
				}
			}
		}
	}
	return found
}

// holdsNoCheckpoints recognises hidden files, which include caches and stepwatch's own records, and installed code.
func holdsNoCheckpoints(name string) bool {
	foldersOfCode := []string{"site-packages", "__pycache__", "node_modules"}
	return strings.HasPrefix(name, ".") || slices.Contains(foldersOfCode, name)
}

// firstEntries returns nothing for a path that is no folder.
func firstEntries(path string) []os.DirEntry {
	dir, err := os.Open(path + "/") // With the slash, a named pipe gives an error and does not block.
	if err != nil {
		return nil
	}
	defer dir.Close()
	entries, _ := dir.ReadDir(maxEntriesPerFolder)
	return entries
}
