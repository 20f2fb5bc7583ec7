package proc

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// File is a file that a process has open.
type File struct {
	Path   string
	Offset int64
}

// Written lists the files that a process has opened to write anew, other than its output. It asks no
// file system, since that may hang.
func Written(pid int) (files []File) {
	entries, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	for _, entry := range entries {
		path, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", pid, entry.Name()))
		if fd, _ := strconv.Atoi(entry.Name()); fd <= 2 || !strings.HasPrefix(path, "/") || strings.HasPrefix(path, "/memfd:") ||
			strings.HasPrefix(path, "/dev/") && !strings.HasPrefix(path, "/dev/shm/") {
			continue
		}
		info, _ := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%s", pid, entry.Name()))
		var offset, flags int64
		if _, err := fmt.Sscanf(string(info), "pos: %d\nflags: %o", &offset, &flags); err == nil && flags&unix.O_ACCMODE != unix.O_RDONLY && flags&unix.O_APPEND == 0 {
			files = append(files, File{path, offset})
		}
	}
	return files
}

// Mapped lists the files that a process has mapped and that have part in their path. It can block, as
// Environ can.
func Mapped(pid int, part string) (paths []string) {
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	for line := range strings.Lines(string(maps)) {
		if at := strings.IndexByte(line, '/'); at >= 0 && strings.Contains(line[at:], part) {
			paths = append(paths, strings.TrimSuffix(line[at:], "\n"))
		}
	}
	return slices.Compact(paths)
}

// Own lists all processes of our user.
func Own() (own []Process) {
	for _, children := range readTable() {
		for _, p := range children {
			var stat unix.Stat_t
			if unix.Stat(fmt.Sprint("/proc/", p.PID), &stat) == nil && int(stat.Uid) == os.Getuid() {
				own = append(own, p)
			}
		}
	}
	return own
}
