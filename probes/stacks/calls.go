package stacks

import (
	"fmt"
	"math/bits"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// fileArgument says where a system call names its file.
type fileArgument int

const (
	noFile fileArgument = iota
	fdFirst
	pathFirst
	pathSecond // after a directory's descriptor
	pollList   // an array of struct pollfd
	selectSet  // the set of descriptors to read from
)

type callShape struct {
	name string
	file fileArgument
}

// calls names the system calls in which threads block. Variants share one name.
var calls = map[uint64]callShape{
	unix.SYS_READ: {"read", fdFirst}, unix.SYS_READV: {"read", fdFirst},
	unix.SYS_PREAD64: {"read", fdFirst}, unix.SYS_PREADV: {"read", fdFirst},
	unix.SYS_WRITE: {"write", fdFirst}, unix.SYS_WRITEV: {"write", fdFirst},
	unix.SYS_PWRITE64: {"write", fdFirst}, unix.SYS_PWRITEV: {"write", fdFirst},
	unix.SYS_SENDFILE: {"write", fdFirst},
	unix.SYS_FSYNC:    {"fsync", fdFirst}, unix.SYS_FDATASYNC: {"fsync", fdFirst},
	unix.SYS_FTRUNCATE: {"truncate", fdFirst}, unix.SYS_FSTAT: {"stat", fdFirst},
	unix.SYS_GETDENTS64: {"readdir", fdFirst}, unix.SYS_IOCTL: {"ioctl", fdFirst},
	unix.SYS_FLOCK: {"flock", fdFirst}, unix.SYS_FCNTL: {"fcntl", fdFirst},
	unix.SYS_RECVFROM: {"recv", fdFirst}, unix.SYS_RECVMSG: {"recv", fdFirst},
	unix.SYS_SENDTO: {"send", fdFirst}, unix.SYS_SENDMSG: {"send", fdFirst},
	unix.SYS_CONNECT: {"connect", fdFirst}, unix.SYS_ACCEPT: {"accept", fdFirst}, unix.SYS_ACCEPT4: {"accept", fdFirst},
	unix.SYS_OPENAT: {"open", pathSecond}, unix.SYS_NEWFSTATAT: {"stat", pathSecond}, unix.SYS_STATX: {"stat", pathSecond},
	unix.SYS_FACCESSAT: {"access", pathSecond}, unix.SYS_MKDIRAT: {"mkdir", pathSecond},
	unix.SYS_RENAMEAT: {"rename", pathSecond}, unix.SYS_RENAMEAT2: {"rename", pathSecond},
	unix.SYS_UNLINKAT: {"unlink", pathSecond}, unix.SYS_READLINKAT: {"readlink", pathSecond},
	unix.SYS_STATFS: {"statfs", pathFirst}, unix.SYS_CHDIR: {"chdir", pathFirst},
	unix.SYS_FUTEX: {"futex", noFile}, unix.SYS_WAIT4: {"wait", noFile}, unix.SYS_WAITID: {"wait", noFile},
	unix.SYS_NANOSLEEP: {"sleep", noFile}, unix.SYS_CLOCK_NANOSLEEP: {"sleep", noFile},
	unix.SYS_PPOLL: {"poll", pollList}, unix.SYS_PSELECT6: {"select", selectSet}, unix.SYS_EPOLL_PWAIT: {"epoll_wait", noFile},
}

// readCalls says for each blocked thread of p in which call, on which file and behind which lock.
func readCalls(p *Process, tapped Capture, m *memory) {
	mounts := sync.OnceValue(func() string { return readText(procPath(p.PID, "mounts")) })
	for i, raw := range tapped.Threads {
		if raw.Syscall == nil {
			continue
		}
		shape, known := calls[raw.Syscall[0]]
		if !known {
			if shape, known = legacyCalls[raw.Syscall[0]]; !known {
				continue
			}
		}
		call := &Call{Name: shape.name}
		call.FD, call.Path = fileOf(p.PID, shape.file, raw.Syscall[1:], m)
		if path.IsAbs(call.Path) {
			call.Mount, call.FS = mountOf(call.Path, mounts())
		}
		p.Threads[i].Call = call
		if command := raw.Syscall[2]; call.Name == "flock" ||
			call.Name == "fcntl" && (command == unix.F_SETLKW || command == unix.F_OFD_SETLKW) {
			var info unix.Stat_t
			_ = unix.Stat(procPath(p.PID, "fd/"+strconv.Itoa(call.FD)), &info)
			p.Threads[i].Lock = &Lock{Path: call.Path, Inode: info.Ino, Holder: LockHolder(info.Ino)}
		}
	}
}

func fileOf(pid int, where fileArgument, args []uint64, m *memory) (fd int, file string) {
	link := func(fd int32) string {
		name := "fd/" + strconv.Itoa(int(fd))
		if fd == unix.AT_FDCWD {
			name = "cwd"
		}
		target, _ := os.Readlink(procPath(pid, name))
		return target
	}
	directory := int32(unix.AT_FDCWD)
	switch where {
	case noFile:
		return -1, ""
	case fdFirst:
		return int(int32(args[0])), link(int32(args[0]))
	case pollList, selectSet:
		// Only a wait for a terminal alone is told apart, since that is a prompt with a timeout.
		only, single := onlyAwaited(where, args, m)
		if target := link(only); single && (target == "/dev/tty" || strings.HasPrefix(target, "/dev/pts/")) {
			return int(only), target
		}
		return -1, ""
	case pathFirst:
		file = m.cString(args[0], unix.PathMax)
	case pathSecond:
		directory, file = int32(args[0]), m.cString(args[1], unix.PathMax)
	}
	if !path.IsAbs(file) {
		file = path.Join(link(directory), file)
	}
	return -1, file
}

// onlyAwaited returns the descriptor for which poll or select waits, if there is exactly one.
func onlyAwaited(where fileArgument, args []uint64, m *memory) (fd int32, single bool) {
	if where == pollList {
		if args[1] != 1 {
			return -1, false
		}
		return int32(m.u32(args[0])), true
	}
	count := uint64(uint32(args[0]))
	if count == 0 || count > 64 || args[1] == 0 {
		return -1, false
	}
	set := m.u64(args[1]) & (1<<count - 1)
	return int32(bits.TrailingZeros64(set)), bits.OnesCount64(set) == 1
}

var unescapeMount = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// mountOf finds the innermost mount that holds file, in the text of /proc/PID/mounts.
func mountOf(file, mounts string) (mount, fs string) {
	for line := range strings.Lines(mounts) {
		fields := strings.Fields(line)
		if len(fields) < 3 {
			continue
		}
		point := unescapeMount.Replace(fields[1])
		if len(point) >= len(mount) && strings.HasPrefix(file+"/", strings.TrimSuffix(point, "/")+"/") {
			mount, fs = point, fields[2]
		}
	}
	return mount, fs
}

// LockHolder returns a process on this node that holds a lock on the file with this inode, or 0. The
// device is not compared, since overlays and btrfs show another one here than in stat.
func LockHolder(inode uint64) int {
	// A line reads "1: FLOCK ADVISORY WRITE 4411 fe:00:1312 0 EOF". Those of waiters have one more field.
	for line := range strings.Lines(readText("/proc/locks")) {
		if fields := strings.Fields(line); len(fields) == 8 && strings.HasSuffix(fields[5], fmt.Sprintf(":%d", inode)) {
			return max(int(number(fields[4])), 0)
		}
	}
	return 0
}
