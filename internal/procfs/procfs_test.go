package procfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
)

func TestReadsThisProcess(t *testing.T) {
	pid := os.Getpid()
	self := Process(pid)
	stat, err := Thread(pid, pid).Stat()
	expect(t, "error", err, nil)
	expect(t, "parent", stat.Parent, os.Getppid())
	expect(t, "listed as a process", slices.Contains(PIDs(), pid), true)
	expect(t, "listed as a thread", slices.Contains(self.ThreadIDs(), pid), true)
	owner, _ := self.Owner()
	expect(t, "owner", owner, os.Geteuid())
	program, _ := os.Executable()
	expect(t, "program", self.Exe(), program)
	expect(t, "mapped program", slices.Contains(self.Maps().Paths(program), program), true)
	expect(t, "has smaps", len(slices.Collect(Self.Smaps())) > 0, true)
}

func TestReadsAnOpenFile(t *testing.T) {
	directory, _ := filepath.EvalSymlinks(t.TempDir())
	file, err := os.Create(filepath.Join(directory, "step 10.pt"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	_, _ = file.WriteString("12345")
	fd := int(file.Fd())
	expect(t, "listed", slices.Contains(Self.FDs(), fd), true)
	expect(t, "target", Self.FDTarget(fd), file.Name())
	info, _ := Self.FDInfo(fd)
	expect(t, "offset", info.Offset, 5)
	content, _ := os.ReadFile(Self.InRoot(file.Name()))
	expect(t, "content", string(content), "12345")
}

func TestEpollFDs(t *testing.T) {
	epoll, err := syscall.EpollCreate1(syscall.EPOLL_CLOEXEC)
	expect(t, "creating the epoll", err, nil)
	defer syscall.Close(epoll)
	expect(t, "an empty epoll", Self.EpollFDs(epoll), nil)

	reader, writer, err := os.Pipe()
	expect(t, "creating the pipe", err, nil)
	defer reader.Close()
	defer writer.Close()
	fd := int(reader.Fd())
	err = syscall.EpollCtl(epoll, syscall.EPOLL_CTL_ADD, fd, &syscall.EpollEvent{Events: syscall.EPOLLIN})
	expect(t, "adding the pipe", err, nil)
	expect(t, "an epoll with one descriptor", Self.EpollFDs(epoll), []int{fd})
}

func TestProcessThatIsGone(t *testing.T) {
	const impossiblePID = 1 << 30
	gone := Process(impossiblePID)
	_, err := gone.Stat()
	expect(t, "stat is missing", errors.Is(err, fs.ErrNotExist), true)
	expect(t, "descriptors", gone.FDs(), nil)
	expect(t, "maps", gone.Maps(), "")
	expect(t, "io", gone.IO(), IO{})
	expect(t, "memory", RSS(impossiblePID), 0)
}

func TestCPUVendor(t *testing.T) {
	root := t.TempDir()
	expect(t, "without the file", CPUVendor(root), "")
	_ = os.Mkdir(root+"/proc", 0o755)
	_ = os.WriteFile(root+"/proc/cpuinfo", []byte("processor\t: 0\nvendor_id\t: AuthenticAMD\n"), 0o644)
	expect(t, "vendor", CPUVendor(root), "AuthenticAMD")
}
