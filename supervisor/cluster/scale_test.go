package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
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
	"stepwatch/launcher"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

const (
	ranksPerNode = 8
	// culpritRank has not joined collective number 9, in which all other ranks wait.
	culpritRank = 77
	// stepsFromBeats is the node.StepSource of the steps that a job reports itself.
	stepsFromBeats node.StepSource = 5
)

// simulatedJob is what the simulated nodes of one job share.
type simulatedJob struct {
	tb    testing.TB
	nodes int
	// stalled stops the steps of all ranks.
	stalled atomic.Bool
	// statuses counts the statuses that all nodes have sent.
	statuses atomic.Int64
}

// join connects the simulated nodes to a real leader, over the real transport.
func (j *simulatedJob) join(contact Contact, version string) {
	for index := range j.nodes {
		hello := transport.Hello{
			Version:  version,
			Instance: strconv.Itoa(index),
			Node:     fmt.Sprintf("gpu%04d", index),
			Index:    index,
			Size:     j.nodes,
			Attempt:  1,
		}
		conn, err := transport.Dial(j.tb.Context(), contact.Addresses[0], contact.Secret, hello)
		must(j.tb, err)
		service := &simulatedNode{job: j, firstRank: index * ranksPerNode}
		go transport.Serve(j.tb.Context(), conn, service, func(node.Status) { j.statuses.Add(1) })
	}
	eventually(j.tb, "two statuses for each node", func() bool { return j.statuses.Load() >= int64(2*j.nodes) })
}

// simulatedNode is a node.Service that has no processes.
type simulatedNode struct {
	// Service is nil. It stands for the calls that a job without rescues never gets.
	node.Service
	job       *simulatedJob
	firstRank int
	step      atomic.Int64
	killed    atomic.Bool
}

func (n *simulatedNode) Status(ctx context.Context, call node.StatusCall) (node.Status, error) {
	select {
	case <-time.After(call.Wait):
	case <-ctx.Done():
	}
	status := node.Status{Attempt: 1, Sequence: call.After + 1, Time: time.Now()}
	status.Progress.Source = stepsFromBeats
	for i := range ranksPerNode {
		rank := node.RankStatus{Rank: n.firstRank + i, GPU: strconv.Itoa(i)}
		status.Progress.Ranks = append(status.Progress.Ranks, rank)
	}
	if n.killed.Load() {
		status.Exit = &node.ExitCode{Code: 143}
		status.Result = &node.AttemptResult{}
	} else if !n.job.stalled.Load() {
		step := n.step.Add(1)
		for i := range ranksPerNode {
			status.Progress.Events = append(status.Progress.Events, machine.Progressed{
				Kind: machine.ProgressStep, Rank: n.firstRank + i, Step: step, RankStep: optional.FromPointer(&step),
			})
		}
	}
	return status, nil
}

// stackInAllReduce returns 30 native and 30 Python frames, as many as a stack in a backward pass has.
func stackInAllReduce() (native, python []stacks.Frame) {
	const torch = "/opt/venv/lib/python3.12/site-packages/torch"
	for i := range 30 {
		native = append(native, stacks.Frame{
			Function: fmt.Sprint("torch::autograd::Engine::part", i),
			File:     torch + "/lib/libtorch_cpu.so",
			Native:   true,
			Offset:   uint64(i + 1),
		})
	}
	python = []stacks.Frame{{Function: "all_reduce", File: torch + "/distributed/distributed_c10d.py", Line: 9}}
	for i := range 29 {
		frame := stacks.Frame{Function: fmt.Sprint("layer", i), File: "/home/user/project/model.py", Line: i + 1}
		python = append(python, frame)
	}
	return native, python
}

var waitingStack, culpritStack = func() (waiting, culprit []stacks.Frame) {
	native, python := stackInAllReduce()
	return append(native, python...), python[1:]
}()

// flightRecorderAnswer returns what the Python client of a rank says when it is asked for its state.
func flightRecorderAnswer(rank, worldSize int) []byte {
	if rank == culpritRank {
		return []byte(`{"joined": {"0": 8}, "pending": [], "groups": {}}`)
	}
	const waiting = `{"joined": {"0": 9}, ` +
		`"pending": [{"group": "0", "operation": "all_reduce", "number": 9, "p2p": false}], ` +
		`"groups": {"0": [[0, %d, 1]]}}`
	return fmt.Appendf(nil, waiting, worldSize)
}

func (n *simulatedNode) Look(_ context.Context, call node.LookCall) (node.LookReply, error) {
	sample := diagnose.Sample{
		WorldSize:    n.job.nodes * ranksPerNode,
		LocalSize:    ranksPerNode,
		PythonStates: map[int]diagnose.PythonState{},
	}
	for i := range ranksPerNode {
		rank := n.firstRank + i
		pid := 100 + i
		answer, err := heartbeat.DecodeAnswer(flightRecorderAnswer(rank, sample.WorldSize))
		if err != nil {
			n.job.tb.Errorf("the answer of rank %d %v", rank, err)
		}
		sample.PythonStates[pid] = answer.State
		thread := stacks.Thread{ID: pid, State: "S", Frames: waitingStack}
		if rank == culpritRank {
			thread.Frames = culpritStack
		}
		sample.Processes = append(sample.Processes, stacks.Process{
			PID: pid, Parent: 99, Name: "python", Rank: rank, State: "S", Threads: []stacks.Thread{thread},
		})
	}
	reply := node.LookReply{Sample: sample}
	if !call.Fresh {
		reply.Work.Activity = diagnose.Idle
	}
	return reply, nil
}

func (n *simulatedNode) Kill(context.Context, node.KillCall) error {
	n.killed.Store(true)
	return nil
}

func (*simulatedNode) Pace(context.Context, node.Call) (map[int]diagnose.PythonState, error) {
	return nil, nil
}

func (*simulatedNode) Collect(context.Context, node.CollectCall) ([]record.Collected, error) {
	return nil, nil
}

func (*simulatedNode) Probe(context.Context, node.ProbeCall) (host.Report, error) {
	return host.Report{}, nil
}

func (*simulatedNode) Launch(context.Context, node.Call) error         { return nil }
func (*simulatedNode) Release(context.Context, node.Call) error        { return nil }
func (*simulatedNode) Signal(context.Context, node.SignalCall) error   { return nil }
func (*simulatedNode) Dismiss(context.Context, node.DismissCall) error { return nil }

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	timeout := time.After(2 * time.Minute)
	polls := time.Tick(5 * time.Millisecond)
	for !holds() {
		select {
		case <-polls:
		case <-timeout:
			tb.Fatalf("gave up waiting for %s", what)
		}
	}
}

// leaderProcess is a stepwatch binary that leads a simulated job.
type leaderProcess struct {
	dir     string
	cmd     *exec.Cmd
	stderr  bytes.Buffer
	contact Contact
}

func (p *leaderProcess) stepwatch(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(p.dir, "stepwatch"), args...)
	cmd.Dir = p.dir
	cmd.Env = []string{"HOME=" + p.dir, "PATH=/usr/bin:/bin"}
	return cmd
}

// startLeaderProcess builds and starts stepwatch, and returns when all of the job's nodes have joined.
func startLeaderProcess(job *simulatedJob, timeout string) *leaderProcess {
	tb := job.tb
	p := &leaderProcess{dir: tb.TempDir()}
	must(tb, exec.Command("go", "build", "-o", p.dir, "stepwatch").Run())
	version, err := p.stepwatch("--version").Output()
	must(tb, err)

	p.cmd = p.stepwatch("--leader", "127.0.0.1:0", "--timeout", timeout, "--startup-timeout", "0",
		"--max-restarts", "0", "sh", "-c", `echo "$`+launcher.ContactVariable+`" >contact; exec sleep 600`)
	p.cmd.Stderr = &p.stderr
	must(tb, p.cmd.Start())
	tb.Cleanup(func() { _ = p.cmd.Process.Kill() })
	eventually(tb, "the leader's contact", func() bool {
		data, _ := os.ReadFile(filepath.Join(p.dir, "contact"))
		return json.Unmarshal(data, &p.contact) == nil
	})
	job.join(p.contact, strings.Fields(string(version))[1])
	return p
}

// measureCPU returns the percentage of a core that the leader uses in the next ten seconds.
func (p *leaderProcess) measureCPU() float64 {
	const period = 10 * time.Second
	before, _ := proc.Find(p.cmd.Process.Pid)
	time.Sleep(period)
	after, _ := proc.Find(p.cmd.Process.Pid)
	return 100 * (after.CPU - before.CPU).Seconds() / period.Seconds()
}

func (p *leaderProcess) peakMiB() float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	kib, _ := strconv.ParseFloat(string(regexp.MustCompile(`VmHWM:\s+(\d+)`).FindSubmatch(status)[1]), 64)
	return kib / 1024
}

func TestManyNodesFitOneScreen(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds the binary")
	}
	job := &simulatedJob{tb: t, nodes: 100}
	leader := startLeaderProcess(job, "3")
	job.stalled.Store(true)
	_ = leader.cmd.Wait()

	printed := leader.stderr.String()
	_, diagnosis, _ := strings.Cut(printed, "stepwatch: no progress")
	want := `^.*\n` +
		`  cause    rank-stuck: rank 77 never joined all_reduce #9; it is in layer0 \(model.py:1\)\n` +
		`  rank 77  gpu0009, pid 105: .*\n` +
		`  ranks 0-76,78-799 wait in all_reduce.*\n.*\n.*\n$`
	if !regexp.MustCompile(want).MatchString(diagnosis) || strings.Contains(printed, leader.contact.Secret) {
		t.Error(printed)
	}
}

func BenchmarkScale(b *testing.B) {
	for _, nodes := range []int{100, 1024} {
		b.Run(fmt.Sprint(nodes, "-nodes"), func(b *testing.B) {
			job := &simulatedJob{tb: b, nodes: nodes}
			leader := startLeaderProcess(job, "0")
			stepping := leader.measureCPU()
			for b.Loop() {
				output, _ := leader.stepwatch("dump").Output()
				// Only the flight recorder's answers have the collective's number.
				if !bytes.Contains(output, []byte("rank 77 never joined all_reduce #9")) {
					b.Fatal(string(output))
				}
			}
			job.stalled.Store(true)
			time.Sleep(4 * time.Second) // By then the leader has begun to look.
			b.ReportMetric(stepping, "%core-stepping")
			b.ReportMetric(leader.measureCPU(), "%core-stalled")
			b.ReportMetric(leader.peakMiB(), "MiB")
		})
	}
}
