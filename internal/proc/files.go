package proc

import (
	"strings"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// File is a file that a process has open.
type File struct {
	Path   string
	Offset int64
}

// FilesBeingWritten lists the files that a process has open for writing. It leaves out the standard streams, and files
// that the process only appends to. It asks no file system, because a file system may hang.
func FilesBeingWritten(pid int) []File {
	var files []File
	process := procfs.Process(pid)
	for _, fd := range process.FDs() {
		path := process.FDTarget(fd)
		if fd <= unix.Stderr || !isStoredFile(path) {
			continue
		}
		info, err := process.FDInfo(fd)
		writable := info.Flags&unix.O_ACCMODE != unix.O_RDONLY
		appends := info.Flags&unix.O_APPEND != 0
		if err == nil && writable && !appends {
			files = append(files, File{Path: path, Offset: info.Offset})
		}
	}
	return files
}

// isStoredFile reports whether the target of a descriptor is a file in a file system, as opposed to a pipe, a socket,
// a device or anonymous memory.
func isStoredFile(target string) bool {
	isDevice := strings.HasPrefix(target, "/dev/") && !strings.HasPrefix(target, "/dev/shm/")
	return strings.HasPrefix(target, "/") && !strings.HasPrefix(target, "/memfd:") && !isDevice
}
