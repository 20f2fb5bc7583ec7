package procfs

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
)

func TestGopsutilIgnoresHostProc(t *testing.T) {
	t.Setenv("HOST_PROC", t.TempDir())
	expect(t, "has memory", RSS(os.Getpid()) > 0, true)
	expect(t, "listed as a process", slices.Contains(PIDs(), os.Getpid()), true)
	program, _ := os.Executable()
	expect(t, "program", Self.Exe(), program)

	usage := ReadHostUsage()
	if usage.AvailableBytes == 0 || usage.AvailableBytes > usage.MemoryBytes || usage.Load < 0 {
		t.Errorf("the host's usage is %+v", usage)
	}
}

func TestReadsAnotherProcess(t *testing.T) {
	child := exec.Command("/bin/sh", "-c", "echo ready; read line")
	child.Dir, _ = filepath.EvalSymlinks(t.TempDir())
	child.Env = []string{"A=1 2", "B=x\ny", "C="}
	stdin, _ := child.StdinPipe()
	stdout, _ := child.StdoutPipe()
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() {
		stdin.Close()
		_ = child.Wait()
	}()
	_, _ = bufio.NewReader(stdout).ReadString('\n')

	dir := Process(child.Process.Pid)
	expect(t, "environment", dir.Environ(), child.Env)
	expect(t, "working directory", dir.WorkingDir(), child.Dir)
}
