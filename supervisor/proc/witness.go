package proc

// #include <stdint.h>
// extern uint64_t stepwatch_ignored_at_start;
import "C"

import (
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// ignoredAtStart is the set of signals that we inherited as ignored. Go remembers only HUP and INT.
func ignoredAtStart() uint64 { return uint64(C.stepwatch_ignored_at_start) }

// A witness is an idle process in our process group. A signal that it received too was not aimed at
// us alone, which nothing in the signal itself can tell. Its code is in early.c.
//
// A nil witness has seen nothing: a signal that arrives twice is better than one that is lost.
type witness struct {
	mu   sync.Mutex
	pid  int
	conn *os.File
}

func startWitness() *witness {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil
	}
	defer theirs.Close()

	// A child inherits the signal mask of the thread that forks it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	all.Val[0] = 1<<31 - 1
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &all, &before)
	pid, err := syscall.ForkExec(self, []string{"sw-witness"}, &syscall.ProcAttr{
		Env:   append(os.Environ(), "_STEPWATCH_WITNESS=1"),
		Files: []uintptr{theirs.Fd()},
	})
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
	if err != nil {
		ours.Close()
		return nil
	}
	return &witness{pid: pid, conn: ours}
}

// saw reports whether the witness has received sig since it was last asked.
func (w *witness) saw(sig syscall.Signal) bool {
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	message := []byte{byte(sig)}
	_ = w.conn.SetDeadline(time.Now().Add(5 * time.Second))
	_, err := w.conn.Write(message)
	if err == nil {
		_, err = w.conn.Read(message)
	}
	if err != nil {
		w.conn.Close() // a late answer must not be taken for the next one
	}
	return err == nil && message[0] == 1
}

func (w *witness) close() {
	if w == nil {
		return
	}
	w.conn.Close()
	_ = unix.Kill(w.pid, unix.SIGKILL) // not yet reaped, so the pid is still its own
	go wait(w.pid, 0)
}
