package transport

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/supervisor/node"
)

const testSecret = "the secret of this test's job"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// withDeadline returns a context whose deadline only a failing test reaches.
func withDeadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// testLeader listens on loopback, and hands over the requests of the agents that know testSecret.
type testLeader struct {
	listener net.Listener
	address  string
	requests chan *JoinRequest
	// strangers yields the error of each handshake that has failed.
	strangers chan error
}

func newTestLeader(t *testing.T) *testLeader {
	listener, addresses, err := ListenOnNetwork("127.0.0.1:0")
	must(t, err)
	return serveOn(t, listener, addresses[0])
}

func serveOn(t *testing.T, listener net.Listener, address string) *testLeader {
	t.Cleanup(func() { listener.Close() })
	leader := &testLeader{
		listener:  listener,
		address:   address,
		requests:  make(chan *JoinRequest, 8),
		strangers: make(chan error, 8),
	}
	acceptor := NewAcceptor(testSecret)
	go guard.AcceptAll(listener, func(conn net.Conn) {
		request, err := acceptor.ReadRequest(conn)
		if err != nil {
			leader.strangers <- err
			return
		}
		leader.requests <- request
	})
	return leader
}

// admit welcomes the next agent.
func (l *testLeader) admit(t *testing.T) *Client {
	client, err := (<-l.requests).Admit()
	must(t, err)
	t.Cleanup(client.Close)
	return client
}

// dialResult is what Dial has returned.
type dialResult struct {
	conn *Conn
	err  error
}

func (l *testLeader) dial(t *testing.T, secret string, hello Hello) <-chan dialResult {
	results := make(chan dialResult, 1)
	go func() {
		conn, err := Dial(t.Context(), l.address, secret, hello)
		results <- dialResult{conn: conn, err: err}
	}()
	return results
}

// connect joins a service to a leader, and returns both ends.
func (l *testLeader) connect(t *testing.T, service node.Service) (*Client, *Conn) {
	dialled := l.dial(t, testSecret, Hello{})
	client := l.admit(t)
	result := <-dialled
	must(t, result.err)
	go Serve(t.Context(), result.conn, service, func(node.Status) {})
	return client, result.conn
}

// fakeService reports each call's argument, and then runs during.
type fakeService struct {
	calls  chan any
	during func() error
	status node.Status
	look   node.LookReply
}

func newFakeService() *fakeService {
	return &fakeService{calls: make(chan any, 16), during: func() error { return nil }}
}

// namedCall tells apart the methods that take a plain node.Call.
type namedCall struct {
	method string
	call   node.Call
}

func (f *fakeService) note(call any) error {
	f.calls <- call
	return f.during()
}

func (f *fakeService) Status(_ context.Context, call node.StatusCall) (node.Status, error) {
	return f.status, f.note(call)
}

func (f *fakeService) Look(_ context.Context, call node.LookCall) (node.LookReply, error) {
	return f.look, f.note(call)
}

func (f *fakeService) Pace(_ context.Context, call node.Call) (map[int]diagnose.PythonState, error) {
	return map[int]diagnose.PythonState{3: {Joined: map[string]int64{"0": 9}}}, f.note(namedCall{"Pace", call})
}

func (f *fakeService) Collect(_ context.Context, call node.CollectCall) ([]record.Collected, error) {
	return []record.Collected{{Rank: 3}}, f.note(call)
}

func (f *fakeService) Probe(_ context.Context, call node.ProbeCall) (host.Report, error) {
	return host.Report{}, f.note(call)
}

func (f *fakeService) BeginRescue(_ context.Context, call node.Call) (node.RescueOffers, error) {
	return node.RescueOffers{}, f.note(namedCall{"BeginRescue", call})
}

func (f *fakeService) Rescue(_ context.Context, call node.RescueCall) (node.RescueReply, error) {
	return node.RescueReply{}, f.note(call)
}

func (f *fakeService) SignalToSave(_ context.Context, call node.SaveCall) (node.SaveProgress, error) {
	return node.SaveProgress{}, f.note(call)
}

func (f *fakeService) EndSaving(_ context.Context, call node.EndSavingCall) error {
	return f.note(call)
}

func (f *fakeService) Launch(_ context.Context, call node.Call) error {
	return f.note(namedCall{"Launch", call})
}

func (f *fakeService) Release(_ context.Context, call node.Call) error {
	return f.note(namedCall{"Release", call})
}

func (f *fakeService) Kill(_ context.Context, call node.KillCall) error       { return f.note(call) }
func (f *fakeService) Signal(_ context.Context, call node.SignalCall) error   { return f.note(call) }
func (f *fakeService) Dismiss(_ context.Context, call node.DismissCall) error { return f.note(call) }

func TestEveryCallReachesItsMethod(t *testing.T) {
	service := newFakeService()
	service.status = node.Status{Attempt: 2, Exit: &node.ExitCode{Code: 0}, Result: &node.AttemptResult{}}
	client, _ := newTestLeader(t).connect(t, service)
	ctx := withDeadline(t)
	call := node.Call{Attempt: 2, ID: 7}
	arrived := func(want any, err error) {
		t.Helper()
		must(t, err)
		if got := <-service.calls; !reflect.DeepEqual(got, want) {
			t.Errorf("the service has got %+v, want %+v", got, want)
		}
	}

	status, err := client.Status(ctx, node.StatusCall{After: 4})
	arrived(node.StatusCall{After: 4}, err)
	if !reflect.DeepEqual(status, service.status) {
		t.Errorf("the exit code 0 has come as %+v", status)
	}
	pace, err := client.Pace(ctx, call)
	arrived(namedCall{"Pace", call}, err)
	collected, err := client.Collect(ctx, node.CollectCall{Call: call})
	arrived(node.CollectCall{Call: call}, err)
	if pace[3].Joined["0"] != 9 || len(collected) != 1 {
		t.Errorf("the replies are %+v and %+v", pace, collected)
	}
	_, err = client.Probe(ctx, node.ProbeCall{Call: call, Stepped: true})
	arrived(node.ProbeCall{Call: call, Stepped: true}, err)
	_, err = client.BeginRescue(ctx, call)
	arrived(namedCall{"BeginRescue", call}, err)
	_, err = client.Rescue(ctx, node.RescueCall{Call: call})
	arrived(node.RescueCall{Call: call}, err)
	_, err = client.SignalToSave(ctx, node.SaveCall{Call: call})
	arrived(node.SaveCall{Call: call}, err)
	arrived(node.EndSavingCall{Call: call}, client.EndSaving(ctx, node.EndSavingCall{Call: call}))
	arrived(namedCall{"Launch", call}, client.Launch(ctx, call))
	arrived(namedCall{"Release", call}, client.Release(ctx, call))
	kill := node.KillCall{Call: call, RunDir: "run"}
	arrived(kill, client.Kill(ctx, kill))
	signal := node.SignalCall{Call: call, Signal: syscall.SIGUSR1}
	arrived(signal, client.Signal(ctx, signal))
	dismissal := node.DismissCall{Call: call, Exit: &node.ExitCode{Code: 0}}
	arrived(dismissal, client.Dismiss(ctx, dismissal))
}

func TestEqualStacksTravelOnce(t *testing.T) {
	waiting := []stacks.Frame{{Function: "all_reduce"}, {Function: "main"}}
	service := newFakeService()
	service.look.Sample.Processes = []stacks.Process{
		{PID: 1, Threads: []stacks.Thread{{ID: 1, Frames: waiting}, {ID: 2}}},
		{PID: 3, Threads: []stacks.Thread{{ID: 3, Frames: slices.Clone(waiting)}, {ID: 4, Frames: waiting[1:]}}},
	}
	client, _ := newTestLeader(t).connect(t, service)

	got, err := client.Look(withDeadline(t), node.LookCall{})
	must(t, err)
	if !reflect.DeepEqual(got, service.look) {
		t.Fatalf("got %+v, want %+v", got, service.look)
	}
	processes := got.Sample.Processes
	if &processes[0].Threads[0].Frames[0] != &processes[1].Threads[0].Frames[0] {
		t.Error("the equal stacks have come twice")
	}
}

func TestHandshakeKeepsItsFormat(t *testing.T) {
	const process = `"process":{"machine":"m","pid":5,"birth":6}`
	sender := Process{Machine: "m", PID: 5, StartTime: 6}
	for want, message := range map[string]any{
		`{"version":"1.0","instance":"i","node":"n","index":1,"size":2,"step":"s","attempt":3,"gpus":"0",` +
			process + `,"from":"f"}`: Hello{
			Version: "1.0", Instance: "i", Node: "n", Index: 1, Size: 2, SlurmStep: "s", Attempt: 3, GPUs: "0",
			Process: sender, From: "f",
		},
		`{"refusal":"r","over":true,` + process + `,"direct":true}`: Welcome{
			Refusal: "r", AttemptOver: true, Process: sender, Direct: true,
		},
	} {
		var written bytes.Buffer
		must(t, writeMessage(&written, message))
		if !bytes.Equal(written.Bytes(), append([]byte{0, byte(len(want))}, want...)) {
			t.Errorf("got %q, want the length and %s", written.String(), want)
		}
	}
}

func TestWrongSecretGetsNoAnswer(t *testing.T) {
	leader := newTestLeader(t)
	result := <-leader.dial(t, "the secret of another job", Hello{})
	if !errors.Is(result.err, errOtherSecret) {
		t.Errorf("the agent's error is %v", result.err)
	}
	select {
	case <-leader.strangers:
	case <-leader.requests:
		t.Error("the leader has read the Hello of another job's agent")
	}
}

func TestOtherVersionIsToldWhy(t *testing.T) {
	leader := newTestLeader(t)
	dialled := leader.dial(t, testSecret, Hello{Version: "0.0.1"})
	request := <-leader.requests
	request.Refuse("this node has "+request.Hello.Version, true)

	err := (<-dialled).err
	refusal, _ := errors.AsType[*RefusedError](err)
	if refusal == nil || *refusal != (RefusedError{Reason: "this node has 0.0.1", AttemptOver: true}) {
		t.Errorf("the agent's error is %v", err)
	}
}

func TestCallNeedsADeadline(t *testing.T) {
	client, _ := newTestLeader(t).connect(t, newFakeService())
	if err := client.Launch(context.Background(), node.Call{}); !errors.Is(err, errNoDeadline) {
		t.Errorf("the error is %v", err)
	}
}

func TestDeadlineEndsACallAndNotItsConnection(t *testing.T) {
	service := newFakeService()
	unblock := make(chan struct{})
	service.during = func() error {
		<-unblock
		return nil
	}
	client, _ := newTestLeader(t).connect(t, service)

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := client.Probe(ctx, node.ProbeCall{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the error is %v", err)
	}
	close(unblock)
	must(t, client.Launch(withDeadline(t), node.Call{}))
}

func TestErrorOfTheAgentIsNoBrokenConnection(t *testing.T) {
	guard.ReportPanics(func(string) {})
	for want, during := range map[string]func() error{
		"attempt 1 is not running here": func() error { return errors.New("attempt 1 is not running here") },
		errPanicked.Error():             func() error { panic("on purpose") },
	} {
		service := newFakeService()
		service.during = during
		client, _ := newTestLeader(t).connect(t, service)
		err := client.Kill(withDeadline(t), node.KillCall{})
		if err == nil || err.Error() != want || errors.Is(err, ErrDisconnected) {
			t.Errorf("the error is %v, want %s", err, want)
		}
	}
}

func TestCallIsRepeatedOnANewConnection(t *testing.T) {
	leader := newTestLeader(t)
	service := newFakeService()
	unblock := make(chan struct{})
	defer close(unblock)
	firstCall := make(chan struct{}, 1)
	firstCall <- struct{}{}
	blocked := make(chan struct{})
	service.during = func() error {
		select {
		case <-firstCall:
			close(blocked)
			<-unblock
		default:
		}
		return nil
	}
	redialer := Redialer{
		Hello:      Hello{Instance: "the only agent"},
		FindLeader: func() (Endpoint, error) { return Endpoint{[]string{leader.address}, testSecret}, nil },
		OnFailure:  func(error, bool) {},
	}
	go func() {
		for {
			conn, err := redialer.Connect(t.Context())
			if err != nil {
				return
			}
			Serve(t.Context(), conn, service, func(node.Status) {})
		}
	}()

	// The first call is still running on the agent when its connection breaks.
	call := node.ProbeCall{Call: node.Call{Attempt: 1, ID: 42}}
	first := leader.admit(t)
	go func() {
		<-blocked
		first.Close()
	}()
	if _, err := first.Probe(withDeadline(t), call); !errors.Is(err, ErrDisconnected) {
		t.Fatalf("the error is %v", err)
	}
	_, err := leader.admit(t).Probe(withDeadline(t), call)
	must(t, err)
	for range 2 {
		if got := <-service.calls; got != call {
			t.Errorf("the service has got %+v, and cannot recognise the repetition", got)
		}
	}
}

func TestRedialerWaitsForItsLeader(t *testing.T) {
	leader := newTestLeader(t)
	errNoFile := errors.New("there is no contact file")
	var failures []error
	redialer := Redialer{
		FindLeader: func() (Endpoint, error) {
			if len(failures) == 0 {
				return Endpoint{}, errNoFile
			}
			nobodyListens := leader.address + "-unused"
			return Endpoint{Addresses: []string{"@" + nobodyListens, leader.address}, Secret: testSecret}, nil
		},
		OnFailure: func(err error, _ bool) { failures = append(failures, err) },
	}
	go func() { _, _ = (<-leader.requests).Admit() }()

	began := time.Now()
	conn, err := redialer.Connect(t.Context())
	must(t, err)
	defer conn.Close()
	if !slices.Equal(failures, []error{errNoFile}) || time.Since(began) < firstRedialPause/2 {
		t.Errorf("after %v, the failures are %v", time.Since(began), failures)
	}
	if got := redialer.addresses(); !slices.Equal(got, []string{leader.address}) {
		t.Errorf("the next round would dial %v", got)
	}
}

func TestClosedPortShowsAnExitOnlyAfterTheLeadersOwnFIN(t *testing.T) {
	for _, direct := range []bool{true, false} {
		// Unlike a port, the random name of this socket is not taken by another test once it is closed.
		listener, addresses, err := ListenOnThisNode()
		must(t, err)
		leader := serveOn(t, listener, addresses[0])
		ctx, cancel := context.WithCancel(t.Context())
		var exited bool
		redialer := Redialer{
			FindLeader: func() (Endpoint, error) { return Endpoint{addresses, testSecret}, nil },
			OnFailure: func(_ error, leaderExited bool) {
				exited = leaderExited
				cancel()
			},
		}
		go func() {
			client, _ := (<-leader.requests).Admit()
			leader.listener.Close()
			client.Close()
		}()
		conn, err := redialer.Connect(ctx)
		must(t, err)
		conn.direct = direct
		Serve(ctx, conn, newFakeService(), func(node.Status) {})

		_, err = redialer.Connect(ctx)
		if !errors.Is(err, context.Canceled) || exited != direct {
			t.Errorf("with direct=%v the leader counts as exited: %v; the error is %v", direct, exited, err)
		}
	}
}

func TestHowAConnectionHasEnded(t *testing.T) {
	closeWithReset := func(conn *Conn) {
		tcp := conn.stream.(interface{ NetConn() net.Conn }).NetConn().(*net.TCPConn)
		_ = tcp.SetLinger(0)
		tcp.Close()
	}
	cases := []struct {
		name               string
		end                func(*Conn)
		wantClosedByKernel bool
	}{
		{"with a FIN", func(conn *Conn) { conn.Close() }, true},
		{"with a reset", closeWithReset, false},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			client, agentConn := newTestLeader(t).connect(t, newFakeService())
			conn := client.Conn()
			if conn.ClosedOrReset() {
				t.Error("an open connection counts as closed")
			}
			c.end(agentConn)
			<-conn.broken
			if conn.OtherProcessIsGone() {
				t.Error("a running process counts as gone")
			}
			if !conn.ClosedOrReset() || conn.ClosedByOtherKernel() != c.wantClosedByKernel {
				t.Errorf("the connection has ended with %v", conn.readErr)
			}
		})
	}
}

func TestOnlyAProcessOfThisMachineCanBeSeenToExit(t *testing.T) {
	self := ownProcess()
	predecessor := Process{Machine: self.Machine, PID: os.Getpid(), StartTime: self.StartTime - 1}
	elsewhere := Process{Machine: "another", PID: self.PID, StartTime: self.StartTime}
	if !self.isVisible() || self.hasExited() {
		t.Error("this process is not seen to run")
	}
	if predecessor.isVisible() || !predecessor.hasExited() {
		t.Error("an earlier process with this pid is taken for this one")
	}
	if newConn(nil, true, elsewhere).other != nil {
		t.Error("a process of another machine is watched")
	}
}

func TestLoopbackAddressOpensNoPortToOthers(t *testing.T) {
	if bound := newTestLeader(t).listener.Addr().String(); !strings.HasPrefix(bound, "127.0.0.1:") {
		t.Errorf("the leader listens on %s", bound)
	}
}
