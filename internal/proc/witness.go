package proc

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// witnessPatience is how long a witness may take to answer.
const witnessPatience = 5 * time.Second

// A witness is an idle process that reports the signals which are sent to its process group. Nothing in
// a signal itself tells where it was aimed. The witness's own code is in early.c.
//
// A nil witness has seen nothing: a signal that arrives twice is better than one that is lost.
type witness struct {
	process Process
	conn    *os.File
	started time.Time
	gone    chan struct{}
	closed  atomic.Bool

	// seen holds the signals for which the witness's observer has returned true.
	seen sightings
	// senders has a key for each signalFrom that the witness has received.
	senders sync.Map

	asked, answered atomic.Uint64
}

type signalFrom struct {
	signal syscall.Signal
	sender int
}

// startWitness starts a witness in a process group of our session, and calls observe for each signal that
// the witness receives. A KILL is reported too, without a sender. It returns nil if the start fails.
func startWitness(group int, observe func(arrival) bool) *witness {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil
	}
	defer theirs.Close()

	attr := &syscall.ProcAttr{
		Env:   append(os.Environ(), "_STEPWATCH_WITNESS=1"),
		Files: []uintptr{theirs.Fd()},
		Sys:   &syscall.SysProcAttr{Setpgid: group != unix.Getpgrp(), Pgid: group},
	}
	var pid int
	withSignalMask(^uint64(0), func() {
		pid, err = startSelf([]string{"sw-witness"}, attr)
	})
	if err != nil {
		ours.Close()
		return nil
	}
	w := &witness{conn: ours, started: time.Now(), gone: make(chan struct{})}
	w.process, _ = Find(pid)
	w.process.PID = pid
	go w.listen(observe)
	return w
}

func (w *witness) listen(observe func(arrival) bool) {
	for {
		next, err := readArrival(w.conn)
		if err != nil {
			status := wait(w.process.PID, 0)
			if status.Signal() == unix.SIGKILL && !w.closed.Load() {
				observe(arrival{signal: unix.SIGKILL, time: next.time})
			}
			close(w.gone)
			return
		}
		if next.signal == 0 {
			w.answered.Add(1)
			continue
		}
		w.senders.Store(signalFrom{next.signal, next.sender}, true)
		if observe(next) {
			w.seen.add(next.signal)
		}
	}
}

// catchUp waits until all signals that have reached the witness are observed, and reports whether they are.
func (w *witness) catchUp() bool {
	if w == nil {
		return false
	}
	if now, _ := Find(w.process.PID); now.State == "T" { // a STOP for the group has hit the witness too
		w.process.Signal(unix.SIGCONT)
	}
	question := w.asked.Add(1)
	_, _ = w.conn.Write([]byte{0}) // this fails only for a witness that is about to be gone
	for waited := time.Duration(0); waited < witnessPatience; waited += time.Millisecond {
		select {
		case <-w.gone:
			return false
		case <-time.After(time.Millisecond):
		}
		if w.answered.Load() >= question {
			return true
		}
	}
	return false
}

// saw reports whether the witness has also received the signal that reached us at the given time.
func (w *witness) saw(sig syscall.Signal, received time.Time) bool {
	return w.catchUp() && w.seen.consume(sig, received)
}

// missed reports whether a signal that we have received is known not to have reached the witness.
func (w *witness) missed(a arrival) bool {
	if w == nil || a.time.Before(w.started.Add(echoWindow)) {
		return false
	}
	received := func() bool {
		_, known := w.senders.Load(signalFrom{a.signal, a.sender})
		return known
	}
	return !received() && w.catchUp() && !received()
}

func (w *witness) close() {
	if w != nil {
		w.closed.Store(true)
		w.process.Signal(unix.SIGKILL)
		w.conn.Close()
	}
}
