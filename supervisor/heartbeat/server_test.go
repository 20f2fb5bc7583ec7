package heartbeat

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/launcher"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type fixture struct {
	*Server
	t *testing.T
}

func serve(t *testing.T) fixture {
	t.Helper()
	dir, err := os.MkdirTemp("", "") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	s, err := Listen(filepath.Join(dir, "s"), func(int) ([]string, []int) { return []string{"RANK=9"}, nil })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close(); _ = os.RemoveAll(dir) })
	return fixture{s, t}
}

func (f fixture) dial(text string) *net.UnixConn {
	f.t.Helper()
	conn, err := net.DialUnix("unix", nil, f.listener.Addr().(*net.UnixAddr))
	if err != nil {
		f.t.Fatal(err)
	}
	f.t.Cleanup(func() { conn.Close() })
	_, _ = io.WriteString(conn, text)
	return conn
}

// say sends text on a connection of its own, and returns once all of it has been dealt with.
func (f fixture) say(text string) {
	conn := f.dial(text)
	_ = conn.CloseWrite()
	_, _ = io.Copy(io.Discard, conn)
}

func (f fixture) want(want ...Progress) {
	f.t.Helper()
	if got := f.Poll(); !slices.Equal(got, want) {
		f.t.Errorf("the progress is %v, want %v", got, want)
	}
}

func (f fixture) until(holds func() bool) {
	for !holds() { // the test's own timeout bounds this
		time.Sleep(time.Millisecond)
	}
}

func TestLines(t *testing.T) {
	for text, want := range map[string][]Progress{
		"hello 1\nstep 5\n":                                                            {{9, Beats, 5}},
		"hello 1 rank=2 unknown=x\r\nstep 0\r\n":                                       {{2, Beats, 0}},
		"hello 1\nstep\nstep\n":                                                        {{9, Beats, 2}},
		"hello 1\nrank 3\ncount optimizer 7\n":                                         {{3, Optimizer, 7}},
		"hello 1\ncount optimizer 7\nstep 2\n":                                         {{9, Beats, 2}},
		"hello 1\ncount batches 7\n":                                                   {{9, Batches, 0}},
		"hello 1\nphase eval 1.5\n":                                                    {{9, Batches, 0}},
		"hello 1\nfuture verb\n\x00\xff\nstep 4\n":                                     {{9, Beats, 4}},
		"hello 1\n" + strings.Repeat("x", 1<<17) + "step 1\nstep 3\n":                  {{9, Beats, 3}},
		"hello 1\nstep 1" + strings.Repeat(" ", maxLine) + "\n":                        nil,
		"hello 1\nstep 5":                                                              nil,
		"hello 1\nstep five\nstep 1e99\ncount x 1\nphase a NaN\nphase a -1\nrank -1\n": nil,
		"hello 2\nstep 5\n":                                                            nil,
		"step 5\nhello 1\nstep 6\n":                                                    nil,
	} {
		f := serve(t)
		f.say(text)
		if got := f.Poll(); !slices.Equal(got, want) {
			t.Errorf("%.60q gives %v, want %v", text, got, want)
		}
	}
}

func TestOnlyAChangeIsProgress(t *testing.T) {
	f := serve(t)
	f.say("hello 1\nstep 5\n")
	f.want(Progress{9, Beats, 5})
	f.say("hello 1\nstep 5\nstep 5\n")
	f.want()
	f.say("hello 1\nstep 0\nstep 5\n") // a reset, and back to the same number
	f.want(Progress{9, Beats, 5})
	f.say("hello 1\nstep\n")
	f.want(Progress{9, Beats, 6})
}

func TestHostileClientsDisturbNoOther(t *testing.T) {
	f := serve(t)
	f.dial("hel")
	flood, stopped := f.dial("hello 1 rank=1\n"), make(chan struct{})
	go func() {
		defer close(stopped)
		for garbage := []byte(strings.Repeat("junk\n", 1000)); ; {
			if _, err := flood.Write(garbage); err != nil {
				return
			}
		}
	}()
	f.until(func() bool { return f.Dropped() > 10000 })
	f.say("hello 1 rank=2\nstep 8\n")
	f.want(Progress{2, Beats, 8})
	flood.Close()
	<-stopped
}

func TestConnectionLimits(t *testing.T) {
	f := serve(t)
	for range maxPerProcess {
		f.dial("hello 1\n")
	}
	f.say("hello 1\nstep 1\n")
	f.want()

	f = serve(t)
	f.mu.Lock()
	f.helloTimeout = time.Millisecond
	f.mu.Unlock()
	if _, err := f.dial("").Read(make([]byte, 1)); err != io.EOF { //nolint:errorlint // a reader's end
		t.Errorf("a silent connection gives %v, want its end", err)
	}
}

func TestOnlyMemoryIsTakenAsAPage(t *testing.T) {
	f := serve(t)
	send := func(fd uintptr) {
		conn := f.dial("hello 1\n")
		if _, _, err := conn.WriteMsgUnix([]byte("page\n"), unix.UnixRights(int(fd)), nil); err != nil {
			t.Fatal(err)
		}
		_ = conn.CloseWrite()
		_, _ = io.Copy(io.Discard, conn)
	}
	pipe, writer, _ := os.Pipe() // reading it would block
	defer pipe.Close()
	defer writer.Close()
	send(pipe.Fd())
	f.want()

	fd, _ := unix.MemfdCreate("page", 0)
	defer unix.Close(fd)
	page := make([]byte, pageSize)
	page[8*Beats], page[8*Step] = 1, 42
	_, _ = unix.Write(fd, page)
	send(uintptr(fd))
	f.want(Progress{9, Beats, 42})
}

func TestPhases(t *testing.T) {
	f := serve(t)
	phases := func() (text string) {
		for _, c := range f.Clients() {
			text += c.Phase.line()
		}
		return text
	}
	path := f.listener.Addr().String()
	if err := Beat(path, nil, Phase{"up load\x1b", new(90 * time.Second)}); err != nil {
		t.Fatal(err)
	}
	f.until(func() bool { return phases() == "phase up_load 90" })
	_ = Beat(path, nil, Phase{})
	f.until(func() bool { return phases() == "" })

	conn := f.dial("hello 1\nphase eval\n")
	f.until(func() bool { return phases() == "phase eval" })
	conn.Close()
	f.until(func() bool { return phases() == "" })
}

func TestOvertakenBeatKeepsTheLaterPhase(t *testing.T) {
	f := serve(t)
	earlier := f.dial("")
	f.say("hello 1 once\nphase upload 0\n")
	_, _ = io.WriteString(earlier, "hello 1 once\nphase\nstep\n")
	_ = earlier.CloseWrite()
	_, _ = io.Copy(io.Discard, earlier)
	if clients := f.Clients(); len(clients) != 1 || clients[0].Phase.Name != "upload" {
		t.Errorf("got %+v", clients)
	}
}

func TestAsk(t *testing.T) {
	f := serve(t)
	conn := f.dial("hello 1 answers\n")
	f.until(func() bool { return len(f.Clients()) == 1 })
	everyone := func(Client) bool { return true }
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if got := f.Ask(ended, "first", everyone); len(got) != 0 {
		t.Errorf("an answer from nowhere: %v", got)
	}
	go func() {
		for questions := bufio.NewScanner(conn); questions.Scan(); {
			words := strings.Fields(questions.Text())
			fmt.Fprintf(conn, "part %[1]s about \npart %[1]s %[2]s\ndone %[1]s\n", words[1], words[2])
		}
	}()
	if got := string(f.Ask(t.Context(), "second", everyone)[os.Getpid()]); got != "about second" {
		t.Errorf("the answer is %q", got)
	}
}

func TestPlaceOf(t *testing.T) {
	for environ, want := range map[string]int{
		"RANK=3 LOCAL_RANK=1 OMPI_COMM_WORLD_RANK=0 SLURM_PROCID=0": 3, "OMPI_COMM_WORLD_RANK=2 PMIX_RANK=2 SLURM_PROCID=0": 2,
		"PMI_RANK=4 SLURM_PROCID=0": 4, "PMIX_RANK=5": 5, "LOCAL_RANK=1 SLURM_PROCID=0": 1, "RANK=-1 SLURM_PROCID=6": 6,
		"RANK=first": launcher.NoRank, "": launcher.NoRank,
	} {
		if got := launcher.RankInfoOf(strings.Fields(environ)).Rank; got != want {
			t.Errorf("the rank of %q is %d, want %d", environ, got, want)
		}
	}
}
