package proc

// #include "signals.h"
import "C"

import (
	"encoding/binary"
	"io"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// firstRealTime and lastSignal are SIGRTMIN and SIGRTMAX as glibc numbers them.
	firstRealTime syscall.Signal = 34
	lastSignal    syscall.Signal = 64

	// siKernel is the si_code of a signal from the kernel, such as the terminal's.
	siKernel = 0x80
)

// endingSignals tell a job to end. The other signals that are passed on are only notifications.
var endingSignals = []syscall.Signal{unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT}

// Ends reports whether a signal that is passed on tells the job to end.
func Ends(sig syscall.Signal) bool { return slices.Contains(endingSignals, sig) }

// passedOn lists the signals that the job must get when they are sent to us. URG and PROF are missing
// because the Go runtime needs them.
func passedOn() []syscall.Signal {
	signals := slices.Concat(endingSignals, []syscall.Signal{
		unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGVTALRM, unix.SIGXCPU, unix.SIGPWR, unix.SIGABRT,
	})
	for sig := firstRealTime; sig <= lastSignal; sig++ {
		signals = append(signals, sig)
	}
	return signals
}

// An arrival is one signal that we or a witness have received.
type arrival struct {
	signal syscall.Signal
	// sender is a pid. It is 0 for the kernel, and for a process outside our pid namespace.
	sender     int
	fromKernel bool
	time       time.Time
}

func readArrival(from io.Reader) (arrival, error) {
	var record struct{ Number, Sender, Code int32 } // as in signals.h
	err := binary.Read(from, binary.NativeEndian, &record)
	return arrival{
		signal: syscall.Signal(record.Number), sender: int(record.Sender), fromKernel: record.Code == siKernel, time: time.Now(),
	}, err
}

// A receiver catches signals together with their senders, which os/signal does not tell. A process has
// at most one.
type receiver struct {
	pipe    int // the end that the handler writes to
	handled atomic.Uint64
}

// newReceiver returns a receiver that calls handle for one arrival after the other.
func newReceiver(handle func(arrival)) (*receiver, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	r := &receiver{pipe: ends[1]}
	go func() {
		arrivals := os.NewFile(uintptr(ends[0]), "signals")
		for {
			next, err := readArrival(arrivals)
			if err != nil {
				return
			}
			handle(next)
			r.handled.Add(1)
		}
	}()
	return r, nil
}

// catchPassedOn catches the signals that are passed on.
func (r *receiver) catchPassedOn() {
	unused := make(chan os.Signal, 1)
	for _, sig := range passedOn() {
		if (ignoredAtStart()|blockedAtStart())&bit(sig) != 0 {
			// This makes Go unblock the signal, and reset its handler in a child that it has forked.
			signal.Notify(unused, sig)
		}
		r.catch(sig)
	}
}

func (r *receiver) catch(sig syscall.Signal) { C.stepwatch_catch(C.int(sig), C.int(r.pipe)) }

// awaitHandled returns once all signals that were caught before the call have been handled.
func (r *receiver) awaitHandled() {
	caught := uint64(C.stepwatch_caught())
	for r.handled.Load() < caught {
		time.Sleep(time.Millisecond)
	}
}

// ignoredAtStart is the set of signals that we inherited as ignored. Go remembers only HUP and INT.
func ignoredAtStart() uint64 { return uint64(C.stepwatch_ignored_at_start) }

// blockedAtStart is the signal mask that we inherited, of which Go unblocks a part.
func blockedAtStart() uint64 { return uint64(C.stepwatch_blocked_at_start) }

// ignore and restore are for the job-control signals, with which the Go runtime does nothing.
func ignore(sig syscall.Signal) { C.stepwatch_set_ignored(C.int(sig), 1) }

func restore(sig syscall.Signal) {
	if ignoredAtStart()&bit(sig) == 0 {
		C.stepwatch_set_ignored(C.int(sig), 0)
	} else {
		ignore(sig)
	}
}

// raise subjects this process to the default action of sig. It returns after a stop, and in PID 1, which
// the kernel shields from its own signals.
func raise(sig syscall.Signal) { C.stepwatch_raise(C.int(sig)) }

// withSignalMask calls f on a thread that blocks exactly the given signals. A child that f starts
// inherits that mask.
func withSignalMask(blocked uint64, f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var mask, earlier unix.Sigset_t
	mask.Val[0] = blocked
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &mask, &earlier)
	f()
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &earlier, nil)
}

// sightings are the times at which another process of ours has received each signal. They show that a
// signal which we have received was not aimed at us alone.
type sightings struct {
	mu         sync.Mutex
	unconsumed map[syscall.Signal][]time.Time
	latest     map[syscall.Signal]time.Time
}

func (s *sightings) add(sig syscall.Signal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.latest == nil {
		s.unconsumed = map[syscall.Signal][]time.Time{}
		s.latest = map[syscall.Signal]time.Time{}
	}
	s.latest[sig] = time.Now()
	s.unconsumed[sig] = append(s.recent(sig, time.Now()), time.Now())
}

// consume reports whether the other process has also received the signal that reached us at the given time.
// Each call uses up one sighting. The kernel merges equal pending signals, so the other process may have
// seen fewer than we have. A used sighting therefore still matches any signal that came within echoWindow
// of it.
func (s *sightings) consume(sig syscall.Signal, received time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if recent := s.recent(sig, received); len(recent) > 0 {
		s.unconsumed[sig] = recent[1:]
		return true
	}
	return s.latest[sig].After(received.Add(-echoWindow))
}

// recent returns the unconsumed sightings that can belong to a signal which reached us at the given time.
func (s *sightings) recent(sig syscall.Signal, received time.Time) []time.Time {
	return slices.DeleteFunc(slices.Clone(s.unconsumed[sig]), func(seen time.Time) bool {
		return received.Sub(seen) > 2*keeperWindow
	})
}
