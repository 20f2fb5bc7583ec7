package proc

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// witnessTimeout is how long a witness may take to answer a ping.
const witnessTimeout = 5 * time.Second

// A witness is an idle process that reports the signals which are sent to its process group. Nothing in a signal itself
// tells where the signal was aimed. The code of the witness process is in witness.c.
//
// A nil witness is valid, and has received nothing: a signal that reaches the job twice is better than a lost signal.
type witness struct {
	process   Process
	socket    *os.File
	startedAt time.Time
	// exited is closed when the witness process has been reaped.
	exited chan struct{}
	// closed means that we have killed the witness ourselves.
	closed atomic.Bool

	// signals holds the signals for which the signalObserver has returned true.
	signals signalLog
	// everReceived has a key of type signalAndSender for every signal that the witness has received.
	everReceived sync.Map

	pingsSent     atomic.Uint64
	pingsAnswered atomic.Uint64
}

type signalAndSender struct {
	signal syscall.Signal
	sender int
}

// A signalObserver is called for each signal that a witness receives, and for a KILL that has ended the witness. The
// sender of a KILL is unknown. The observer returns true if the signal is one that Forward may later ask about.
type signalObserver func(receivedSignal) (addToLog bool)

// startWitness starts a witness in a process group of our session. It returns nil if the start fails.
func startWitness(group int, observe signalObserver) *witness {
	ourEnd, witnessEnd, err := socketPair()
	if err != nil {
		return nil
	}
	defer witnessEnd.Close()

	attr := &syscall.ProcAttr{
		Env:   append(os.Environ(), "_STEPWATCH_WITNESS=1"),
		Files: []uintptr{witnessEnd.Fd()},
		Sys:   &syscall.SysProcAttr{Setpgid: group != unix.Getpgrp(), Pgid: group},
	}
	var pid int
	withSignalMask(allSignals, func() {
		pid, err = startSelf([]string{"sw-witness"}, attr)
	})
	if err != nil {
		ourEnd.Close()
		return nil
	}
	w := &witness{socket: ourEnd, startedAt: time.Now(), exited: make(chan struct{})}
	w.process = findChild(pid)
	go w.readReports(observe)
	return w
}

// readReports handles what the witness sends, until the witness exits.
func (w *witness) readReports(observe signalObserver) {
	for {
		received, err := readSignal(w.socket)
		if err != nil {
			status := reap(w.process.PID, 0)
			if status.Signal() == unix.SIGKILL && !w.closed.Load() {
				observe(receivedSignal{signal: unix.SIGKILL, time: received.time})
			}
			close(w.exited)
			return
		}
		if received.signal == 0 { // Signal 0 is the answer to a ping.
			w.pingsAnswered.Add(1)
			continue
		}
		w.everReceived.Store(signalAndSender{received.signal, received.sender}, true)
		if observe(received) {
			w.signals.add(received.signal)
		}
	}
}

// catchUp waits until the observer has handled all signals that have reached the witness. It returns false if the
// witness is gone or does not answer.
func (w *witness) catchUp() bool {
	if w == nil {
		return false
	}
	// A STOP for the group has stopped the witness too.
	if current, _ := Find(w.process.PID); current.State == "T" {
		w.process.Signal(unix.SIGCONT)
	}
	ping := w.pingsSent.Add(1)
	_, _ = w.socket.Write([]byte{0}) // The write fails only if the witness is exiting.
	for waited := time.Duration(0); waited < witnessTimeout; waited += time.Millisecond {
		select {
		case <-w.exited:
			return false
		case <-time.After(time.Millisecond):
		}
		if w.pingsAnswered.Load() >= ping {
			return true
		}
	}
	return false
}

// alsoReceived reports whether the witness has also received the signal that reached us at receivedAt.
func (w *witness) alsoReceived(sig syscall.Signal, receivedAt time.Time) bool {
	return w.catchUp() && w.signals.consume(sig, receivedAt)
}

// didNotReceive reports whether a signal that we have received is known not to have reached the witness. Nothing is
// known of a signal that may have been sent before the witness existed.
func (w *witness) didNotReceive(received receivedSignal) bool {
	if w == nil || received.time.Before(w.startedAt.Add(broadcastWindow)) {
		return false
	}
	wasReported := func() bool {
		_, found := w.everReceived.Load(signalAndSender{received.signal, received.sender})
		return found
	}
	return !wasReported() && w.catchUp() && !wasReported()
}

func (w *witness) close() {
	if w != nil {
		w.closed.Store(true)
		w.process.Signal(unix.SIGKILL)
		w.socket.Close()
	}
}
