package stacks

import (
	"path"

	"stepwatch/internal/procfs"
)

// This file reads the parts of a snapshot that need no access to the memory of the process.

// maxOpenFiles bounds the descriptors that are examined in each process.
const maxOpenFiles = 2048

// readThreadState returns a thread without its frames, system call and lock. hasOwnPIDs means that the process is in
// a pid namespace below ours.
func readThreadState(pid int, captured CapturedThread, hasOwnPIDs bool) Thread {
	dir := procfs.Thread(pid, captured.ID)
	stat, _ := dir.Stat()
	schedstat := dir.Schedstat()
	transferred := dir.IO()
	var innerID int
	if hasOwnPIDs {
		innerID = dir.Status().InnerID
	}
	return Thread{
		InnerID:     innerID,
		ID:          captured.ID,
		Name:        stat.Name,
		State:       stat.State,
		Wchan:       dir.Wchan(),
		Samples:     captured.Samples,
		Transferred: transferred.Read + transferred.Written,
		// Waiting for a CPU counts too, so that a busy thread looks busy on an overloaded node.
		Runnable: max(stat.CPU(), schedstat.OnCPU+schedstat.WaitingForCPU),
	}
}

// readUsage sets the running totals, the descriptors and the exit status of a snapshot. It reads the offsets of files
// and not their sizes. An offset is known without asking a file system, which may be the one that hangs.
func readUsage(snapshot *Process, process procfs.Dir) {
	transferred := process.IO()
	stat, _ := process.Stat()
	snapshot.Usage = Usage{Read: transferred.Read, Stored: transferred.Stored, ChildCPU: stat.ChildCPU}
	if stat.State == "Z" {
		snapshot.ExitStatus = stat.ExitStatus
	}
	fds := process.FDs()
	for _, fd := range fds[:min(len(fds), maxOpenFiles)] {
		target := process.FDTarget(fd)
		if isPipe(target) || isSocket(target) {
			snapshot.Descriptors.Held = append(snapshot.Descriptors.Held, target)
		}
		if !path.IsAbs(target) {
			continue
		}
		if info, err := process.FDInfo(fd); err == nil {
			snapshot.Usage.Files = append(snapshot.Usage.Files, OpenFile{FD: fd, Path: target, Offset: info.Offset})
		}
	}
}
