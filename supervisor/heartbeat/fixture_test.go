package heartbeat

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

// environRank is the rank in the environment of every client of a fixture.
const environRank = 9

// fixture is a Server, with helpers that act as its clients.
type fixture struct {
	t      *testing.T
	server *Server
	path   string
}

func newFixture(t *testing.T) fixture {
	t.Helper()
	return newFixtureWith(t, func(int) Identity {
		return Identity{Environ: []string{fmt.Sprint("RANK=", environRank)}}
	})
}

func newFixtureWith(t *testing.T, identify IdentifyFunc) fixture {
	t.Helper()
	dir, err := os.MkdirTemp("", "") // The path of t.TempDir can be too long for a socket.
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	path := filepath.Join(dir, "socket")
	server, err := Listen(path, identify)
	must(t, err)
	t.Cleanup(server.Close)
	return fixture{t: t, server: server, path: path}
}

// dial sends text on a new connection, and leaves the connection open.
func (f fixture) dial(text string) *net.UnixConn {
	f.t.Helper()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: f.path, Net: "unix"})
	must(f.t, err)
	f.t.Cleanup(func() { conn.Close() })
	_, _ = io.WriteString(conn, text)
	return conn
}

// send sends text on a new connection, and returns when the server has handled the text and closed the connection.
func (f fixture) send(text string) {
	f.t.Helper()
	hangUp(f.dial(text))
}

// hangUp ends a connection, and waits for the server to close its end.
func hangUp(conn *net.UnixConn) {
	_ = conn.CloseWrite()
	_, _ = io.Copy(io.Discard, conn)
}

func (f fixture) wantProgress(want ...Progress) {
	f.t.Helper()
	if got := f.server.Poll(); !slices.Equal(got, want) {
		f.t.Errorf("the progress is %v, want %v", got, want)
	}
}

// await waits for a condition that the server's goroutines will bring about.
func (f fixture) await(what string, holds func() bool) {
	f.t.Helper()
	deadline := time.After(time.Minute)
	retry := time.Tick(time.Millisecond)
	for !holds() {
		select {
		case <-retry:
		case <-deadline:
			f.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// awaitClients waits until the server lists a number of clients, and returns those clients.
func (f fixture) awaitClients(count int) []Client {
	f.t.Helper()
	f.await(fmt.Sprint(count, " clients"), func() bool { return len(f.server.Clients()) == count })
	return f.server.Clients()
}

func everyClient(Client) bool {
	return true
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantEqual(t *testing.T, what string, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %.300s, want %.300s", what, fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", want))
	}
}
