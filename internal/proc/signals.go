package proc

// #include "signals.h"
import "C"

import (
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// firstRealTimeSignal and lastSignal are SIGRTMIN and SIGRTMAX, as glibc numbers them.
const (
	firstRealTimeSignal syscall.Signal = 34
	lastSignal          syscall.Signal = 64
)

// endingSignals tell a job to end. The other signals that are forwarded are only notifications.
var endingSignals = []syscall.Signal{unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT}

// EndsJob reports whether a forwarded signal tells the job to end, and is not just a notification.
func EndsJob(sig syscall.Signal) bool { return slices.Contains(endingSignals, sig) }

// forwardedSignals lists the signals that the job must get when they are sent to us. URG and PROF are missing because
// the Go runtime needs them.
func forwardedSignals() []syscall.Signal {
	signals := slices.Concat(endingSignals, []syscall.Signal{
		unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGVTALRM, unix.SIGXCPU, unix.SIGPWR, unix.SIGABRT,
	})
	for sig := firstRealTimeSignal; sig <= lastSignal; sig++ {
		signals = append(signals, sig)
	}
	return signals
}

// signalSet has bit N-1 set for signal N, as the kernel's signal masks have.
type signalSet uint64

const allSignals = ^signalSet(0)

func signalSetOf(sig syscall.Signal) signalSet { return 1 << (sig - 1) }

func (s signalSet) has(sig syscall.Signal) bool { return s&signalSetOf(sig) != 0 }

// ignoredAtStart returns the signals that this process inherited as ignored. Go itself remembers only HUP and INT.
func ignoredAtStart() signalSet { return signalSet(C.stepwatch_ignored_at_start) }

// blockedAtStart returns the signal mask that this process inherited. Go unblocks a part of that mask.
func blockedAtStart() signalSet { return signalSet(C.stepwatch_blocked_at_start) }

// ignoreSignal makes the kernel discard sig. It is only for the job-control signals, which the Go runtime leaves alone.
func ignoreSignal(sig syscall.Signal) { C.stepwatch_ignore(C.int(sig)) }

// restoreSignal gives a job-control signal the action that this process inherited.
func restoreSignal(sig syscall.Signal) {
	if ignoredAtStart().has(sig) {
		ignoreSignal(sig)
	} else {
		C.stepwatch_set_default_action(C.int(sig))
	}
}

// raise subjects this process to the default action of sig. It returns if that action is a stop, once the process is
// continued. It also returns in PID 1, which the kernel shields from its own signals.
func raise(sig syscall.Signal) { C.stepwatch_raise(C.int(sig)) }

// withSignalMask calls f on a thread that blocks exactly the given signals. A child that f starts inherits that mask.
func withSignalMask(blocked signalSet, f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var mask, earlierMask unix.Sigset_t
	mask.Val[0] = uint64(blocked)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &mask, &earlierMask)
	f()
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &earlierMask, nil)
}

// signalOurGroup sends sig to every process in our process group, this process included.
func signalOurGroup(sig syscall.Signal) { _ = unix.Kill(0, sig) }
