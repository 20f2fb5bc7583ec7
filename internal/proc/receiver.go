package proc

// #include "signals.h"
import "C"

import (
	"encoding/binary"
	"io"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// siKernel is the si_code of a signal that the kernel has sent, as it does for the terminal.
const siKernel = 0x80

// receivedSignal is one signal that this process or a witness has received.
type receivedSignal struct {
	signal syscall.Signal
	// sender is a pid. It is 0 for the kernel, and for a process outside our pid namespace.
	sender     int
	fromKernel bool
	// time is when the signal was read from the handler or from the witness.
	time time.Time
}

// readSignal reads one struct stepwatch_received_signal, as signals.h defines it. The time is set on errors too.
func readSignal(from io.Reader) (receivedSignal, error) {
	var record struct {
		Number int32
		Sender int32
		Code   int32
	}
	err := binary.Read(from, binary.NativeEndian, &record)
	return receivedSignal{
		signal:     syscall.Signal(record.Number),
		sender:     int(record.Sender),
		fromKernel: record.Code == siKernel,
		time:       time.Now(),
	}, err
}

// A signalReceiver catches signals together with their senders, which os/signal does not tell. A handler in signals.c
// writes each signal to a pipe, and a goroutine reads that pipe. A process has at most one signalReceiver.
type signalReceiver struct {
	// pipeFD is the end of the pipe that the handler writes to.
	pipeFD int
	// handled counts the signals that the goroutine has finished with.
	handled atomic.Uint64
}

// newSignalReceiver returns a receiver that calls handle for one signal after the other. It catches no signal yet.
func newSignalReceiver(handle func(receivedSignal)) (*signalReceiver, error) {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	r := &signalReceiver{pipeFD: pipe[1]}
	go func() {
		readEnd := os.NewFile(uintptr(pipe[0]), "signals")
		for {
			received, err := readSignal(readEnd)
			if err != nil {
				return
			}
			handle(received)
			r.handled.Add(1)
		}
	}()
	return r, nil
}

func (r *signalReceiver) catchForwardedSignals() {
	neverRead := make(chan os.Signal, 1)
	for _, sig := range forwardedSignals() {
		if ignoredAtStart().has(sig) || blockedAtStart().has(sig) {
			// Notify makes Go unblock the signal, and reset the signal's handler in each child that Go forks.
			signal.Notify(neverRead, sig)
		}
		r.catch(sig)
	}
}

func (r *signalReceiver) catch(sig syscall.Signal) { C.stepwatch_catch(C.int(sig), C.int(r.pipeFD)) }

// awaitHandled returns once all signals that were caught before the call have been handled.
func (r *signalReceiver) awaitHandled() {
	caught := uint64(C.stepwatch_caught_count())
	for r.handled.Load() < caught {
		time.Sleep(time.Millisecond)
	}
}
