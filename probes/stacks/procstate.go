package stacks

import (
	"path"

	"stepwatch/internal/procfs"
)

// This file reads the parts of a snapshot that need no access to the memory of the process.

// maxOpenFiles bounds the descriptors that are examined in each process.
const maxOpenFiles = 2048

// readThreadState returns a thread without its frames, system call and lock.
func readThreadState(pid int, captured CapturedThread) Thread {
	dir := procfs.Thread(pid, captured.ID)
	stat, _ := dir.Stat()
	schedstat := dir.Schedstat()
	return Thread{
		ID:      captured.ID,
		Name:    stat.Name,
		State:   stat.State,
		Wchan:   dir.Wchan(),
		Samples: captured.Samples,
		// Waiting for a CPU counts too, so that a busy thread looks busy on an overloaded node.
		Runnable: max(stat.CPU(), schedstat.OnCPU+schedstat.WaitingForCPU),
	}
}

func readUsage(process procfs.Dir) Usage {
	transferred := process.IO()
	stat, _ := process.Stat()
	return Usage{
		Read:     transferred.Read,
		Stored:   transferred.Stored,
		ChildCPU: stat.ChildCPU,
		Files:    readOpenFiles(process),
	}
}

// readOpenFiles reads offsets and not sizes. An offset is known without asking a file system, which may be the one
// that hangs.
func readOpenFiles(process procfs.Dir) (files []OpenFile) {
	fds := process.FDs()
	for _, fd := range fds[:min(len(fds), maxOpenFiles)] {
		target := process.FDTarget(fd)
		if !path.IsAbs(target) {
			continue
		}
		if info, err := process.FDInfo(fd); err == nil {
			files = append(files, OpenFile{FD: fd, Path: target, Offset: info.Offset})
		}
	}
	return files
}
