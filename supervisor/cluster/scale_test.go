package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/optional"
	"stepwatch/internal/proc"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

const (
	ranksPerNode = 8
	culprit      = 77
)

// simulated is an agent with no processes. It speaks the real protocol to a real leader.
type simulated struct {
	*fleet
	index  int
	step   atomic.Int64
	killed atomic.Bool
}

// fleet is a leader with its simulated agents.
type fleet struct {
	testing.TB
	dir     string
	nodes   int
	leader  *exec.Cmd
	stderr  bytes.Buffer
	contact Contact
	version string
	hung    atomic.Bool
	pulses  atomic.Int64
}

func (s *simulated) Pulse(request Request, pulse *NodeStatus) error {
	time.Sleep(request.Wait)
	s.pulses.Add(1)
	if *pulse = (NodeStatus{Attempt: 1, Time: time.Now(), ProgressReport: node.ProgressReport{Source: 4}}); s.killed.Load() {
		pulse.Exit, pulse.Remains = &Exit{143}, &node.AttemptResult{}
	} else if !s.hung.Load() {
		step := s.step.Add(1)
		for i := range ranksPerNode {
			pulse.Events = append(pulse.Events, machine.Progressed{Kind: machine.ProgressStep, Rank: s.index*ranksPerNode + i, Step: step, RankStep: optional.FromPointer(&step)})
		}
	}
	for i := range ranksPerNode {
		pulse.Ranks = append(pulse.Ranks, node.RankStatus{Rank: s.index*ranksPerNode + i, GPU: strconv.Itoa(i)})
	}
	return nil
}

// stack has 30 native and 30 Python frames, as one in a backward pass does.
func stack(innermost string) (frames []stacks.Frame) {
	for i := range 30 {
		frames = append(frames, stacks.Frame{Function: fmt.Sprint("torch::autograd::Engine::part", i), File: "/opt/venv/lib/python3.12/site-packages/torch/lib/libtorch_cpu.so", Native: true, Offset: uint64(i + 1)})
	}
	frames = append(frames, stacks.Frame{Function: innermost, File: "/opt/venv/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py", Line: 9})
	for i := range 29 {
		frames = append(frames, stacks.Frame{Function: fmt.Sprint("layer", i), File: "/home/user/project/model.py", Line: i + 1})
	}
	return frames
}

var waiting, stuck = stack("all_reduce"), stack("all_reduce")[31:]

func (s *simulated) Look(request Request, summary *Summary) error {
	world := s.nodes * ranksPerNode
	e := diagnose.Evidence{WorldSize: world, LocalSize: ranksPerNode, PythonStates: map[int]diagnose.PythonState{}}
	for i := range ranksPerNode {
		rank, frames := s.index*ranksPerNode+i, waiting
		insight := diagnose.PythonState{Joined: map[string]int64{"0": 9}, Pending: []diagnose.Operation{{Group: "0", Name: "all_reduce", Number: 9, Members: diagnose.RankSet{{Count: world, Stride: 1}}}}}
		if rank == culprit {
			frames, insight = stuck, diagnose.PythonState{Joined: map[string]int64{"0": 8}}
		}
		e.PythonStates[100+i] = insight
		e.Processes = append(e.Processes, stacks.Process{PID: 100 + i, Parent: 99, Name: "python", Rank: rank, State: "S", Threads: []stacks.Thread{{ID: 100 + i, State: "S", Frames: frames}}})
	}
	if *summary = pack(e); !request.Fresh {
		summary.Work.Activity = diagnose.Idle
	}
	return nil
}

func (s *simulated) Kill(Request, *bool) error         { s.killed.Store(true); return nil }
func (s *simulated) Probe(Request, *host.Report) error { return nil }
func (s *simulated) Dismiss(Request, *bool) error      { return nil }

func (f *fleet) must(err error) {
	if f.Helper(); err != nil {
		f.Fatal(err)
	}
}

func (f *fleet) until(holds func() bool) {
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			f.Fatal("gave up waiting")
		}
	}
}

func (f *fleet) stepwatch(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(f.dir, "stepwatch"), args...)
	cmd.Dir, cmd.Env = f.dir, []string{"HOME=" + f.dir, "PATH=/usr/bin:/bin"}
	return cmd
}

func (f *fleet) join(hello Hello) (net.Conn, Welcome) {
	conn, welcome, err := greet(context.Background(), f.contact.Addresses[0], f.contact.Secret, hello)
	f.must(err)
	f.Cleanup(func() { conn.Close() })
	return conn, welcome
}

func newFleet(t testing.TB, nodes int, timeout string) *fleet {
	f := &fleet{TB: t, dir: t.TempDir(), nodes: nodes}
	f.must(exec.Command("go", "build", "-o", f.dir, "stepwatch").Run())
	version, err := f.stepwatch("--version").Output()
	f.must(err)
	f.version = strings.Fields(string(version))[1]
	f.leader = f.stepwatch("--leader", "127.0.0.1:0", "--timeout", timeout, "--startup-timeout", "0", "--max-restarts", "0",
		"sh", "-c", `echo "$`+ContactVariable+`" >contact; exec sleep 600`)
	f.leader.Stderr = &f.stderr
	f.must(f.leader.Start())
	t.Cleanup(func() { _ = f.leader.Process.Kill() })
	f.until(func() bool {
		data, _ := os.ReadFile(filepath.Join(f.dir, "contact"))
		return json.Unmarshal(data, &f.contact) == nil
	})
	for i := range nodes {
		conn, welcome := f.join(Hello{Version: f.version, Instance: strconv.Itoa(i), Node: fmt.Sprintf("gpu%04d", i), Index: i, Size: nodes, Attempt: 1})
		if welcome.Refusal != "" {
			t.Fatal(welcome.Refusal)
		}
		server := rpc.NewServer()
		f.must(server.RegisterName("Station", &simulated{fleet: f, index: i}))
		go server.ServeConn(conn)
	}
	f.until(func() bool { return f.pulses.Load() >= int64(2*nodes) })
	return f
}

func TestManyNodesFitOneScreen(t *testing.T) {
	f := newFleet(t, 100, "3")
	for want, hello := range map[string]Hello{
		"the leader has stepwatch " + f.version + ", and this node 0.0.1": {Version: "0.0.1", Attempt: 1},
		"its attempt is over":       {Version: f.version, Index: 100},
		"node 5 has joined already": {Version: f.version, Index: 5, Attempt: 1},
	} {
		if _, welcome := f.join(hello); !strings.HasPrefix(welcome.Refusal, want) {
			t.Errorf("the refusal is %q, want %q", welcome.Refusal, want)
		}
	}
	if _, _, err := greet(context.Background(), f.contact.Addresses[0], "another job", Hello{}); err == nil {
		t.Error("a stranger was answered")
	}
	f.hung.Store(true)
	_ = f.leader.Wait()
	_, verdict, _ := strings.Cut(f.stderr.String(), "stepwatch: no progress")
	want := `^.*\n  cause    rank-stuck: rank 77 never joined all_reduce #9\n  rank 77  gpu0009, pid 105: .*\n  ranks 0-76,78-799 wait in all_reduce.*\n.*\n.*\n$`
	if !regexp.MustCompile(want).MatchString(verdict) || strings.Contains(f.stderr.String(), f.contact.Secret) {
		t.Error(f.stderr.String())
	}
}

func BenchmarkScale(b *testing.B) {
	for _, nodes := range []int{100, 1024} {
		b.Run(fmt.Sprint(nodes, "-nodes"), func(b *testing.B) {
			f := newFleet(b, nodes, "0")
			share := func() float64 {
				before, _ := proc.Find(f.leader.Process.Pid)
				time.Sleep(10 * time.Second)
				after, _ := proc.Find(f.leader.Process.Pid)
				return 10 * (after.CPU - before.CPU).Seconds()
			}
			stepping := share()
			for b.Loop() {
				if output, _ := f.stepwatch("dump").Output(); !bytes.Contains(output, []byte("rank 77 never joined")) {
					b.Fatal(string(output))
				}
			}
			f.hung.Store(true)
			time.Sleep(4 * time.Second)
			b.ReportMetric(stepping, "%core-stepping")
			b.ReportMetric(share(), "%core-stalled")
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", f.leader.Process.Pid))
			kib, _ := strconv.ParseFloat(string(regexp.MustCompile(`VmHWM:\s+(\d+)`).FindSubmatch(status)[1]), 64)
			b.ReportMetric(kib/1024, "MiB")
		})
	}
}
