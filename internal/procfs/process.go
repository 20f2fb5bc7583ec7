package procfs

import (
	"os"

	"golang.org/x/sys/unix"
)

// ThreadIDs lists the threads of a process, in ascending order.
func (d Dir) ThreadIDs() []int { return numberedEntries(d.path("task")) }

// Owner returns the id of the user who owns the process.
func (d Dir) Owner() (uid int, err error) {
	var info unix.Stat_t
	err = unix.Stat(string(d), &info)
	return int(info.Uid), err
}

// SetName sets the name that ps and top show. A process may set only its own name.
func (d Dir) SetName(name string) error { return os.WriteFile(d.path("comm"), []byte(name), 0) }

// VolunteerForOOMKill makes the process, and the children that it starts from now on, the first ones that the kernel
// kills when memory runs out. That takes no privilege.
func (d Dir) VolunteerForOOMKill() error {
	const highestScore = "1000"
	return os.WriteFile(d.path("oom_score_adj"), []byte(highestScore), 0)
}

// ExeLink returns a path that opens the process's program, even after the program's file was replaced or removed.
func (d Dir) ExeLink() string { return d.path("exe") }

// InRoot returns a path that opens the file which the process knows by an absolute path. The process may be in a
// container, where that path means another file than here. Once the process has ended, all such files are missing.
func (d Dir) InRoot(absolutePath string) string { return d.path("root") + absolutePath }

// MountNamespace returns a name such as "mnt:[4026531841]". Processes for which it is equal see the same mounts.
func (d Dir) MountNamespace() string { return readLink(d.path("ns/mnt")) }

// PIDNamespace returns a name such as "pid:[4026531836]". Processes for which it is equal see the same pids.
func (d Dir) PIDNamespace() string { return readLink(d.path("ns/pid")) }

// OpenMemory opens the process's memory for reading. The kernel checks permission when the file is opened, not when
// it is read, so the file also serves a child that is no ancestor of the process. Opening and reading can block.
func (d Dir) OpenMemory() (*os.File, error) { return os.Open(d.path("mem")) }

// IO holds the running totals of an io file, in bytes.
type IO struct {
	// Read and Written have gone through read, write, sendfile and similar calls, on any kind of file. The kernel
	// does not count send and recv.
	Read    uint64
	Written uint64
	// Stored has been sent to storage.
	Stored uint64
}

// IO reads the io file. gopsutil cannot replace it, because its IOCounters leaves out rchar and wchar, and only those
// count the reads from the page cache and from network file systems.
func (d Dir) IO() IO { return parseIO(readText(d.path("io"))) }

func parseIO(text string) IO {
	return IO{
		Read:    decimal(valueOf(text, "rchar")),
		Written: decimal(valueOf(text, "wchar")),
		Stored:  decimal(valueOf(text, "write_bytes")),
	}
}
