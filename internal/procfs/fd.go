package procfs

import (
	"os"
	"strconv"
	"strings"
)

// FDs lists the open file descriptors of a process, in ascending order. The list for Self includes the descriptor
// through which the list was read, and which is closed again.
func (d Dir) FDs() []int { return numberedEntries(d.path("fd")) }

// FDTarget returns what a descriptor refers to: a path, or a name such as "pipe:[81]". It does not ask the file's
// file system, which may hang.
func (d Dir) FDTarget(fd int) string { return readLink(d.FDLink(fd)) }

// FDLink returns a path that leads to the file behind a descriptor, even after the file was removed.
func (d Dir) FDLink(fd int) string { return d.path("fd/" + strconv.Itoa(fd)) }

// FDInfo is the state of a file descriptor.
type FDInfo struct {
	Offset int64
	Flags  int // as given to open, such as O_WRONLY|O_APPEND
}

// FDInfo reads the fdinfo file of a descriptor. It does not ask the file's file system, which may hang.
func (d Dir) FDInfo(fd int) (FDInfo, error) {
	data, err := os.ReadFile(d.path("fdinfo/" + strconv.Itoa(fd)))
	if err != nil {
		return FDInfo{}, err
	}
	return parseFDInfo(string(data))
}

func parseFDInfo(text string) (FDInfo, error) {
	offset, offsetErr := strconv.ParseInt(valueOf(text, "pos"), 10, 64)
	flags, flagsErr := strconv.ParseInt(valueOf(text, "flags"), 8, 64)
	if offsetErr != nil || flagsErr != nil {
		return FDInfo{}, ErrMalformed
	}
	return FDInfo{Offset: offset, Flags: int(flags)}, nil
}

// EpollFDs lists the descriptors that an epoll descriptor watches.
func (d Dir) EpollFDs(fd int) []int {
	return parseEpollFDs(readText(d.path("fdinfo/" + strconv.Itoa(fd))))
}

// parseEpollFDs reads the lines that begin as in "tfd:        5 events:       19".
func parseEpollFDs(text string) []int {
	var watched []int
	for line := range strings.Lines(text) {
		var fields [2]string
		splitFields(line, fields[:])
		if fields[0] == "tfd:" {
			watched = append(watched, int(decimal(fields[1])))
		}
	}
	return watched
}
