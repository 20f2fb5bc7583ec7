package inspect

import (
	"bufio"
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/stacks"
)

// TestMain lets the test binary serve as the children.
func TestMain(m *testing.M) {
	childMain := Roles[os.Args[0]]
	if childMain == nil {
		os.Exit(m.Run())
	}
	if err := childMain(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// startShell starts a shell that waits for input until the test ends.
func startShell(t *testing.T, environ ...string) proc.Process {
	t.Helper()
	shell := exec.Command("/bin/sh", "-c", "echo ready; read line")
	shell.Env = environ
	stdin, _ := shell.StdinPipe()
	stdout, _ := shell.StdoutPipe()
	if err := shell.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		stdin.Close()
		_ = shell.Wait()
	})
	_, _ = bufio.NewReader(stdout).ReadString('\n')
	return proc.Process{PID: shell.Process.Pid, Parent: os.Getpid(), Name: "sh"}
}

// endedProcess has a pid that no process can have.
var endedProcess = proc.Process{PID: 1 << 30, State: "S", CPU: time.Second}

func TestStacksComeFromAChild(t *testing.T) {
	var inspector Inspector
	snapshots := inspector.Stacks(t.Context(), []proc.Process{endedProcess, startShell(t)})
	if ended := snapshots[0]; ended.Problem == "" || ended.ReaderError != "" {
		t.Errorf("a process that has ended gives %+v", ended)
	}
	if shell := snapshots[1]; shell.Problem != "" || shell.Name != "sh" || shell.RSS == 0 {
		t.Errorf("the shell gives %+v", shell)
	}
}

func TestSettingsComeFromAChild(t *testing.T) {
	config := filepath.Join(t.TempDir(), "nccl.conf")
	if err := os.WriteFile(config, []byte("NCCL_IB_HCA=mlx5_7\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	shell := startShell(t, "UCX_NET_DEVICES=mlx5_1:1", "NCCL_CONF_FILE="+config)
	var inspector Inspector
	all := inspector.Settings(t.Context(), []proc.Process{endedProcess, shell})
	if len(all) != 1 || all[0].UCXDevices != "mlx5_1:1" || !strings.Contains(fmt.Sprint(all[0].NCCL), "mlx5_7") {
		t.Errorf("got %+v", all)
	}
}

func TestStuckProcessIsNotReadTwice(t *testing.T) {
	var inspector Inspector
	var reads atomic.Int32
	entered := make(chan struct{}, 2)
	unblock := make(chan struct{})
	defer close(unblock)
	stuckRead := func(int) bool {
		reads.Add(1)
		entered <- struct{}{}
		<-unblock
		return true
	}
	use := func(int, bool) { t.Error("a stuck read has a result") }

	first, cancelFirst := context.WithCancel(t.Context())
	go func() {
		<-entered
		cancelFirst()
	}()
	readEach(first, &inspector, []proc.Process{{PID: 7}}, stuckRead, use)

	second, cancelSecond := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancelSecond()
	readEach(second, &inspector, []proc.Process{{PID: 7}}, stuckRead, use)
	if reads.Load() != 1 {
		t.Errorf("the process was read %d times", reads.Load())
	}
}

func TestCrashedChildKeepsWhatItDelivered(t *testing.T) {
	var output bytes.Buffer
	encoder := gob.NewEncoder(&output)
	_ = encoder.Encode(stacks.Process{PID: 7, State: "R"})
	_ = encoder.Encode(stacks.Process{PID: endedProcess.PID, State: "R"})
	delivered := decodeAll[stacks.Process](output.Bytes()[:output.Len()-1])

	snapshots := completeSnapshots([]proc.Process{endedProcess, {PID: 7}}, delivered, errors.New("crashed"))
	if unread := snapshots[0]; unread.ReaderError != "crashed" || unread.Threads[0].Runnable != endedProcess.CPU {
		t.Errorf("the process that was cut off gives %+v", unread)
	}
	if read := snapshots[1]; read.State != "R" || read.Problem != "" {
		t.Errorf("the process that was delivered gives %+v", read)
	}
}

func TestRepliesAreToldFromDriverOutput(t *testing.T) {
	var got []int
	for _, line := range []string{"1\n", replyPrefix + "2\n", "no line end" + replyPrefix + "3\n", replyPrefix + "["} {
		if reply, ok := parseReply[int]([]byte(line)); ok {
			got = append(got, reply)
		}
	}
	if !slices.Equal(got, []int{2, 3}) {
		t.Errorf("got %v", got)
	}
}

func TestCheckFinding(t *testing.T) {
	for _, c := range []struct {
		err     error
		verdict probes.Verdict
		outcome string
	}{
		{nil, probes.Healthy, "passed"},
		{exec.Command("/bin/sh", "-c", "exit 1").Run(), probes.Unhealthy, "failed"},
		{exec.Command("/bin/sh", "-c", "exit 2").Run(), probes.Unknown, "ended with exit status 2"},
		{context.DeadlineExceeded, probes.Unknown, "did not finish within --probe-timeout"},
	} {
		got := checkFinding("ibcheck", "first\nlast\n\n", c.err)
		if got.Verdict != c.verdict || got.Message != `--check "ibcheck" `+c.outcome+": last" {
			t.Errorf("%v gives %+v", c.err, got)
		}
	}
}
