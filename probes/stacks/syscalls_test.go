package stacks

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"stepwatch/internal/optional"
	"stepwatch/internal/procfs"
)

// threadIn returns the snapshot of a fake thread of this process that is blocked in call, with the path argument
// "shard.tar".
func threadIn(call procfs.Syscall) Thread {
	snapshot := Process{PID: os.Getpid(), Threads: make([]Thread, 1)}
	arguments := CopiedArguments{Path: optional.FromPointer(new("shard.tar"))}
	readSyscalls(&snapshot, Capture{Threads: []CapturedThread{{Syscall: call, Arguments: arguments}}})
	return snapshot.MainThread()
}

func TestSyscallsNameTheirFiles(t *testing.T) {
	path, _ := filepath.EvalSymlinks(t.TempDir())
	directory, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer directory.Close()
	fd := int(directory.Fd())
	args := [6]uint64{uint64(fd)}

	open := threadIn(procfs.Syscall{InCall: true, Number: unix.SYS_OPENAT, Args: args}).Call
	if open.Name != "open" || open.FD != -1 || open.Path != path+"/shard.tar" || open.FS == "" {
		t.Errorf("openat gives %+v", open)
	}
	if err := unix.Flock(fd, unix.LOCK_EX); err != nil {
		t.Fatal(err)
	}
	flock := threadIn(procfs.Syscall{InCall: true, Number: unix.SYS_FLOCK, Args: args})
	if flock.Call.FD != fd || flock.Lock == nil || flock.Lock.Path != path || flock.Lock.Inode == 0 {
		t.Errorf("flock gives %+v and %+v", flock.Call, flock.Lock)
	}
	if fcntl := threadIn(procfs.Syscall{InCall: true, Number: unix.SYS_FCNTL, Args: args}); fcntl.Lock != nil {
		t.Errorf("an fcntl that takes no lock gives %+v", fcntl.Lock)
	}
	if outside := threadIn(procfs.Syscall{}); outside.Call != nil {
		t.Errorf("a thread outside any call gives %+v", outside.Call)
	}
}

func TestRelativePathsKeepTheirParentSteps(t *testing.T) {
	t.Chdir("/")
	for file, want := range map[string]string{"./a/b": "/a/b", "link/../b": "/link/../b", "/a/../b": "/a/../b"} {
		if got := absolutePath(procfs.Self, unix.AT_FDCWD, file); got != want {
			t.Errorf("%s gives %s, want %s", file, got, want)
		}
	}
}
