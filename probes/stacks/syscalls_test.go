package stacks

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// threadIn describes a thread of this process that is said to be in a system call. If the call takes a path, that
// is "shard.tar".
func threadIn(call procfs.Syscall) Thread {
	snapshot := Process{PID: os.Getpid(), Threads: make([]Thread, 1)}
	capture := Capture{Threads: []CapturedThread{{Syscall: call, PathArgument: "shard.tar"}}}
	readSyscalls(&snapshot, capture, newRemoteMemory(bytes.NewReader(nil)))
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

func TestPathOfACallIsFromTheMomentOfTheCapture(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "fifo")
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("FIFO", fifo)
	target, _ := startTarget(t, buildTarget(t), "open")
	capture := CaptureThreads(target.Process.Pid, 1)
	if _, err := os.ReadFile(fifo); err != nil {
		t.Fatal(err)
	}
	if call := readCapture(t, capture).MainThread().Call; call == nil || call.Path != fifo {
		t.Errorf("the call is %+v, want one on %s", call, fifo)
	}
}
