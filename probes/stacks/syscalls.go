package stacks

import (
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// fileArgument says where a system call names its file.
type fileArgument int

const (
	noFile fileArgument = iota
	fdInFirstArg
	pathInFirstArg
	pathInSecondArg // The first argument is the descriptor of a directory.
	fdsInPollArray  // The arguments are an array of struct pollfd, and its length.
	fdsInSelectSet  // The arguments are a count of descriptors, and the set of those to read from.
	fdsInEpoll      // The first argument is an epoll descriptor.
)

// syscallInfo describes a system call. The variants of a call share one name.
type syscallInfo struct {
	name string
	file fileArgument
}

// blockingSyscalls lists, by number, the system calls in which threads block. legacySyscalls has more.
var blockingSyscalls = map[uint64]syscallInfo{
	unix.SYS_READ:            {"read", fdInFirstArg},
	unix.SYS_READV:           {"read", fdInFirstArg},
	unix.SYS_PREAD64:         {"read", fdInFirstArg},
	unix.SYS_PREADV:          {"read", fdInFirstArg},
	unix.SYS_WRITE:           {"write", fdInFirstArg},
	unix.SYS_WRITEV:          {"write", fdInFirstArg},
	unix.SYS_PWRITE64:        {"write", fdInFirstArg},
	unix.SYS_PWRITEV:         {"write", fdInFirstArg},
	unix.SYS_SENDFILE:        {"write", fdInFirstArg},
	unix.SYS_FSYNC:           {"fsync", fdInFirstArg},
	unix.SYS_FDATASYNC:       {"fsync", fdInFirstArg},
	unix.SYS_FTRUNCATE:       {"truncate", fdInFirstArg},
	unix.SYS_FSTAT:           {"stat", fdInFirstArg},
	unix.SYS_GETDENTS64:      {"readdir", fdInFirstArg},
	unix.SYS_IOCTL:           {"ioctl", fdInFirstArg},
	unix.SYS_FLOCK:           {"flock", fdInFirstArg},
	unix.SYS_FCNTL:           {"fcntl", fdInFirstArg},
	unix.SYS_RECVFROM:        {"recv", fdInFirstArg},
	unix.SYS_RECVMSG:         {"recv", fdInFirstArg},
	unix.SYS_SENDTO:          {"send", fdInFirstArg},
	unix.SYS_SENDMSG:         {"send", fdInFirstArg},
	unix.SYS_CONNECT:         {"connect", fdInFirstArg},
	unix.SYS_ACCEPT:          {"accept", fdInFirstArg},
	unix.SYS_ACCEPT4:         {"accept", fdInFirstArg},
	unix.SYS_OPENAT:          {"open", pathInSecondArg},
	unix.SYS_NEWFSTATAT:      {"stat", pathInSecondArg},
	unix.SYS_STATX:           {"stat", pathInSecondArg},
	unix.SYS_FACCESSAT:       {"access", pathInSecondArg},
	unix.SYS_MKDIRAT:         {"mkdir", pathInSecondArg},
	unix.SYS_RENAMEAT:        {"rename", pathInSecondArg},
	unix.SYS_RENAMEAT2:       {"rename", pathInSecondArg},
	unix.SYS_UNLINKAT:        {"unlink", pathInSecondArg},
	unix.SYS_READLINKAT:      {"readlink", pathInSecondArg},
	unix.SYS_STATFS:          {"statfs", pathInFirstArg},
	unix.SYS_CHDIR:           {"chdir", pathInFirstArg},
	unix.SYS_FUTEX:           {"futex", noFile},
	unix.SYS_WAIT4:           {"wait", noFile},
	unix.SYS_WAITID:          {"wait", noFile},
	unix.SYS_NANOSLEEP:       {"sleep", noFile},
	unix.SYS_CLOCK_NANOSLEEP: {"sleep", noFile},
	unix.SYS_PPOLL:           {"poll", fdsInPollArray},
	unix.SYS_PSELECT6:        {"select", fdsInSelectSet},
	unix.SYS_EPOLL_PWAIT:     {"epoll_wait", fdsInEpoll},
}

// lookUpSyscall describes the system call in which a thread is blocked. known is false if the thread is in no
// call, or in one that the tables do not list.
func lookUpSyscall(state procfs.Syscall) (info syscallInfo, known bool) {
	if !state.InCall {
		return syscallInfo{}, false
	}
	info, known = blockingSyscalls[state.Number]
	if !known {
		info, known = legacySyscalls[state.Number]
	}
	return info, known
}

// readSyscalls says for each blocked thread of the snapshot in which call it waits, on which file and for which lock.
func readSyscalls(snapshot *Process, capture Capture) {
	process := procfs.Process(snapshot.PID)
	mounts := sync.OnceValue(process.Mounts)
	for i, captured := range capture.Threads {
		state := captured.Syscall
		info, known := lookUpSyscall(state)
		if !known {
			continue
		}
		call := &Call{Name: info.name}
		call.FD, call.Path = fileOfCall(process, info.file, captured)
		if path.IsAbs(call.Path) {
			mount := mounts().Holding(path.Clean(call.Path))
			call.Mount = mount.Point
			call.FS = mount.Type
		}
		snapshot.Threads[i].Call = call
		if waitsForLock(state) {
			var file unix.Stat_t
			_ = unix.Stat(process.FDLink(call.FD), &file)
			snapshot.Threads[i].Lock = &Lock{Path: call.Path, Inode: file.Ino, Holder: procfs.LockHolder(file.Ino)}
		}
	}
}

func waitsForLock(call procfs.Syscall) bool {
	if call.Number == unix.SYS_FCNTL {
		command := call.Args[1]
		return command == unix.F_SETLKW || command == unix.F_OFD_SETLKW
	}
	return call.Number == unix.SYS_FLOCK
}

// fileOfCall returns the descriptor that a system call uses, or -1, and the path of the call's file, or "".
func fileOfCall(process procfs.Dir, where fileArgument, thread CapturedThread) (fd int, file string) {
	firstArgAsFD := int(int32(thread.Syscall.Args[0]))
	arguments := thread.Arguments
	switch {
	case where == fdInFirstArg:
		return firstArgAsFD, targetOf(process, firstArgAsFD)
	case where == pathInFirstArg && arguments.Path.Set:
		return -1, absolutePath(process, unix.AT_FDCWD, arguments.Path.Value)
	case where == pathInSecondArg && arguments.Path.Set:
		return -1, absolutePath(process, firstArgAsFD, arguments.Path.Value)
	case arguments.OnlyAwaitedFD.Set:
		return awaitedTerminal(process, arguments.OnlyAwaitedFD.Value)
	case where == fdsInEpoll && isTerminal(process.FDTarget(unix.Stdin)):
		// The kernel locks an epoll while it lists the descriptors, so a job that has no terminal is spared that.
		if watched := process.EpollFDs(firstArgAsFD); len(watched) == 1 {
			return awaitedTerminal(process, watched[0])
		}
	}
	return -1, ""
}

// awaitedTerminal is fileOfCall for a poll, select or epoll_wait on one descriptor. It names the file only if that is
// a terminal, because such a wait is a prompt.
func awaitedTerminal(process procfs.Dir, awaited int) (fd int, file string) {
	if target := process.FDTarget(awaited); isTerminal(target) {
		return awaited, target
	}
	return -1, ""
}

func isTerminal(file string) bool { return file == "/dev/tty" || strings.HasPrefix(file, "/dev/pts/") }

// targetOf returns what a descriptor refers to. AT_FDCWD stands for the working directory.
func targetOf(process procfs.Dir, fd int) string {
	if fd == unix.AT_FDCWD {
		return process.WorkingDir()
	}
	return process.FDTarget(fd)
}

// absolutePath keeps each "..", because after a symbolic link ".." does not undo the name before it.
func absolutePath(process procfs.Dir, directoryFD int, file string) string {
	if path.IsAbs(file) {
		return file
	}
	directory := targetOf(process, directoryFD)
	if slices.Contains(strings.Split(file, "/"), "..") {
		return strings.TrimSuffix(directory, "/") + "/" + file
	}
	return path.Join(directory, file)
}
