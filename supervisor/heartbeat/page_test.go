package heartbeat

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// testPage is a shared page, as a client writes to it.
type testPage struct {
	t    *testing.T
	file *os.File
}

// sharePage connects with a "hello" line, hands over a new page, and closes the connection.
func (f fixture) sharePage(hello string) testPage {
	f.t.Helper()
	fd, err := unix.MemfdCreate("page", unix.MFD_CLOEXEC)
	must(f.t, err)
	file := os.NewFile(uintptr(fd), "page")
	f.t.Cleanup(func() { file.Close() })
	must(f.t, file.Truncate(2*answerOffset))
	f.sendDescriptor(hello, fd)
	return testPage{t: f.t, file: file}
}

func (f fixture) sendDescriptor(hello string, fd int) {
	f.t.Helper()
	conn := f.dial(hello)
	_, _, err := conn.WriteMsgUnix([]byte("page\n"), unix.UnixRights(fd), nil)
	must(f.t, err)
	hangUp(conn)
}

func (p testPage) write(offset int64, data []byte) {
	p.t.Helper()
	_, err := p.file.WriteAt(data, offset)
	must(p.t, err)
}

func (p testPage) setCounter(counter Counter, value uint64) {
	p.write(int64(counter)*counterSize, binary.NativeEndian.AppendUint64(nil, value))
}

func (p testPage) setText(offset int64, text string) {
	header := binary.NativeEndian.AppendUint32(nil, uint32(len(text)))
	header = binary.NativeEndian.AppendUint32(header, crc32.ChecksumIEEE([]byte(text)))
	p.write(offset, append(header, text...))
}

func TestPipeIsNotTakenAsAPage(t *testing.T) {
	f := newFixture(t)
	reader, writer, err := os.Pipe()
	must(t, err)
	defer reader.Close()
	defer writer.Close()
	f.sendDescriptor("hello 1\n", int(reader.Fd()))
	f.wantProgress()
	f.awaitClients(0) // A client with a page would stay for as long as the test's process runs.
}

func TestPageIsReadAfterItsConnectionHasClosed(t *testing.T) {
	f := newFixture(t)
	page := f.sharePage("hello 1\n")
	f.wantProgress()
	page.setCounter(Step, 42)
	f.wantProgress(Progress{9, Beats, 42})
	f.wantProgress()

	page.setCounter(Saves, 1)
	page.write(phaseOffset, []byte("upload"))
	f.wantProgress(Progress{9, Batches, 0})
	want := []Client{{PID: os.Getpid(), Rank: environRank, Phase: Phase{Name: "upload"}, Stepped: true, Saving: true}}
	clients := f.server.Clients()
	want[0].ConnectedAt = clients[0].ConnectedAt
	wantEqual(t, "the clients", clients, want)

	must(t, page.file.Truncate(0))
	f.wantProgress()
}

func TestEachWholeStatusLineIsAppliedOnce(t *testing.T) {
	f := newFixture(t)
	page := f.sharePage("hello 1\n")
	pollSaves := func() int {
		f.server.Poll()
		return f.server.History().Saves
	}
	page.setText(statusOffset, "saved early")
	wantEqual(t, "the saves in the first status", pollSaves(), 1)

	page.setText(statusOffset, "saved early\nsaved late")
	page.write(statusOffset+textHeaderSize, []byte("?"))
	wantEqual(t, "the saves while the status is half written", pollSaves(), 1)

	page.write(statusOffset+textHeaderSize, []byte("s"))
	wantEqual(t, "the saves once the status is whole", pollSaves(), 2)
	wantEqual(t, "the dropped lines", f.server.Dropped(), 0)
}

func TestAskOnThePageTakesOnlyTheCurrentAnswer(t *testing.T) {
	f := newFixture(t)
	page := f.sharePage("hello 1\n")
	page.setText(statusOffset, "answers")
	f.server.Poll()
	page.setText(answerOffset, "2 {}")
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	wantEqual(t, "the answers to question 1", f.server.Ask(ended, TopicPace, everyClient), map[int][]byte{})
	answers := f.server.Ask(ended, TopicPace, everyClient)
	wantEqual(t, "the answer to question 2", string(answers[os.Getpid()]), "{}")
}

func TestNewerPageReplacesAClientButBothPagesAreRead(t *testing.T) {
	f := newFixture(t)
	earlier := f.sharePage("hello 1 farewell rank=1\n")
	f.sharePage("hello 1 farewell rank=2\n")
	client := f.awaitClients(1)[0]
	wantEqual(t, "the rank of the remaining client", client.Rank, 2)
	wantEqual(t, "whether that client is closed", client.Closed, false)
	earlier.setCounter(Optimizer, 3)
	f.wantProgress(Progress{1, Optimizer, 3})
}

func TestAwaitExitReturnsForAZombie(t *testing.T) {
	child := exec.Command("cat")
	input, err := child.StdinPipe()
	must(t, err)
	must(t, child.Start())
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	proc.AwaitExitOf(ended, child.Process.Pid) // The child still runs, so only the context can end this wait.

	input.Close()
	proc.AwaitExitOf(t.Context(), child.Process.Pid)
	var status unix.Siginfo
	must(t, unix.Waitid(unix.P_PID, child.Process.Pid, &status, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil))
	wantEqual(t, "the signal that reports the child's exit", status.Signo, int32(unix.SIGCHLD))
	must(t, child.Wait())
}
