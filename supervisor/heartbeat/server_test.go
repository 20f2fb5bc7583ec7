package heartbeat

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestFloodAndHalfALineDelayNoOtherClient(t *testing.T) {
	f := newFixture(t)
	f.dial("hel")
	flood := f.dial("hello 1 rank=1\n")
	var flooding sync.WaitGroup
	flooding.Go(func() {
		junk := []byte(strings.Repeat("junk\n", 1000))
		for {
			if _, err := flood.Write(junk); err != nil {
				return
			}
		}
	})
	f.await("dropped lines", func() bool { return f.server.Dropped() > 10000 })
	f.send("hello 1 rank=2\nstep 8\n")
	f.wantProgress(Progress{2, Beats, 8})
	flood.Close()
	flooding.Wait()
}

func TestConnectionsOfOneProcessAreLimited(t *testing.T) {
	f := newFixture(t)
	for range maxClientsPerProcess {
		f.dial("hello 1\n")
	}
	f.send("hello 1\nstep 1\n")
	f.wantProgress()
	wantEqual(t, "the dropped connections", f.server.Dropped(), 1)
}

func TestSilentConnectionIsClosed(t *testing.T) {
	f := newFixture(t)
	f.server.mu.Lock()
	f.server.helloTimeout = time.Millisecond
	f.server.mu.Unlock()
	_, err := f.dial("").Read(make([]byte, 1))
	wantEqual(t, "the result of reading", err, io.EOF)
}

func TestDrainReadsWhatClosedClientsHaveSent(t *testing.T) {
	f := newFixture(t)
	for step := range 20 {
		f.dial(fmt.Sprintf("hello 1 rank=%d\nstep 1\n", step)).Close()
	}
	f.server.Drain(t.Context())
	wantEqual(t, "the ranks with progress", len(f.server.Poll()), 20)
}

func TestBeatUsesTheAbstractAddressIfTheSocketIsMissing(t *testing.T) {
	t.Setenv("RANK", "4")
	f := newFixture(t)
	abstract, err := f.server.ListenAbstract(f.path)
	must(t, err)
	must(t, os.Remove(f.path))
	must(t, Beat(f.path, new(int64(7)), Phase{}))
	var progress []Progress
	f.await("the beat", func() bool {
		progress = f.server.Poll()
		return len(progress) > 0
	})
	wantEqual(t, "the progress", progress, []Progress{{4, Beats, 7}})

	abstract.Close()
	if Beat(f.path, nil, Phase{}) == nil {
		t.Error("a beat to no socket gives no error")
	}
}

func TestAskOnTheSocketIgnoresALateAnswer(t *testing.T) {
	f := newFixture(t)
	conn := f.dial("hello 1 answers\n")
	f.awaitClients(1)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	wantEqual(t, "the answers of a silent client", f.server.Ask(ended, "first", everyClient), map[int][]byte{})

	go func() {
		questions := bufio.NewScanner(conn)
		for questions.Scan() {
			words := strings.Fields(questions.Text())
			fmt.Fprintf(conn, "part %[1]s about \npart %[1]s %[2]s\ndone %[1]s\n", words[1], words[2])
		}
	}()
	answers := f.server.Ask(t.Context(), "second", everyClient)
	wantEqual(t, "the answer", string(answers[os.Getpid()]), "about second")
}

func TestAskDoesNotWaitForClientsThatCannotAnswer(t *testing.T) {
	f := newFixture(t)
	f.dial("hello 1\n")
	f.dial("hello 1 answers rank=1\n")
	f.dial("hello 1 answers\nbye\nhooked\n")
	f.awaitClients(3)
	f.await("the last line", f.server.HookWatchesOptimizers)
	asked := f.server.sendQuestion(TopicState, func(client Client) bool { return client.Rank != 1 })
	wantEqual(t, "the number of clients that were asked", len(asked), 0)
}
