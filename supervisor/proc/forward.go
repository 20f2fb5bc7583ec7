package proc

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// echoWindow is how long a sender that signals processes one by one is given to reach the job itself.
	echoWindow = 100 * time.Millisecond
	// keeperWindow is how long the keeper may take to tell of a signal, on a busy node.
	keeperWindow = time.Second
)

// Notify subscribes c to the signals that are passed on to the job.
func Notify(c chan<- os.Signal) {
	signal.Notify(c, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2)
}

// Deaf reports whether sig means nothing to the job, as HUP under nohup: it was ignored when we
// started, and the command has not installed a handler since. t may be nil.
func (t *Tree) Deaf(sig syscall.Signal) bool {
	if ignoredAtStart()&bit(sig) == 0 {
		return false
	}
	if t == nil {
		return true
	}
	main, err := Find(t.main.PID)
	return err != nil || main.Ignores(sig)
}

// Forward makes a signal that we received reach the job exactly once. It blocks for a moment.
//
// The job shares our process group, so a signal from the terminal or to the group has reached it
// already; so has one that a scheduler sent to every process. The witness, which is in the group,
// shows the first case, and the keeper, which is not, the second.
//
// ranks lists the pids of the ranks, and is called only for USR1 and USR2. A signal that kills the
// command outright, as TERM does a wrapper script, is handed on to the children that it leaves.
func (t *Tree) Forward(sig syscall.Signal, ranks func() []int) {
	family := t.Processes()
	time.Sleep(echoWindow)
	toGroup := t.witness.saw(sig)

	// Starting at the keeper's children would include daemons, which no launcher would signal. They
	// are all there is, though, once the command has gone.
	roots := slices.DeleteFunc(slices.Clone(family), func(p Process) bool { return p.PID != t.main.PID })
	if len(roots) == 0 {
		roots = childrenOf(t.keeper.PID, family)
	}
	var targets []Process
	if sig == unix.SIGUSR1 || sig == unix.SIGUSR2 {
		pids := ranks()
		for _, root := range roots {
			found := listeners(root, sig, family, pids)
			if len(found) == 0 {
				found = []Process{root}
			}
			targets = append(targets, found...)
		}
	} else {
		targets = heirs(roots, sig, family)
	}
	patience := time.Duration(0)
	if toGroup {
		targets = slices.DeleteFunc(targets, func(p Process) bool { return p.Group == unix.Getpgrp() })
		if len(targets) > 0 {
			patience = keeperWindow
		}
	}
	if t.keeperSaw(sig, patience) {
		return
	}
	for _, p := range targets {
		p.Signal(sig)
	}
	if !toGroup && slices.ContainsFunc(targets, func(p Process) bool { return p.PID == t.main.PID && !p.Catches(sig) && !p.Ignores(sig) }) {
		t.forwardToLatecomers(sig, family)
	}
}

// forwardToLatecomers reaches the children that a wrapper has started between our scan and its death.
func (t *Tree) forwardToLatecomers(sig syscall.Signal, scanned []Process) {
	select {
	case <-t.exited:
	case <-time.After(keeperWindow):
	}
	family := t.Processes()
	orphans := slices.DeleteFunc(childrenOf(t.keeper.PID, family), func(p Process) bool {
		return slices.ContainsFunc(scanned, func(known Process) bool { return known.PID == p.PID })
	})
	for _, p := range heirs(orphans, sig, family) {
		p.Signal(sig)
	}
}

// keeperSaw reports whether the keeper has just received sig too, or tells of it within patience.
func (t *Tree) keeperSaw(sig syscall.Signal, patience time.Duration) bool {
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		t.mu.Lock()
		saw := t.broadcast[sig].After(start.Add(-2 * keeperWindow))
		delete(t.broadcast, sig)
		t.mu.Unlock()
		if saw || time.Since(start) >= patience {
			return saw
		}
	}
}

// heirs returns roots and, below each that will die of sig and so cannot pass it on, its children.
func heirs(roots []Process, sig syscall.Signal, family []Process) (all []Process) {
	for _, p := range roots {
		all = append(all, p)
		if !p.Catches(sig) && !p.Ignores(sig) {
			all = append(all, heirs(childrenOf(p.PID, family), sig, family)...)
		}
	}
	return all
}

// listeners returns the topmost processes from p down that handle sig or are ranks. The launchers
// above them would only die of it.
func listeners(p Process, sig syscall.Signal, family []Process, ranks []int) (found []Process) {
	if p.Catches(sig) || slices.Contains(ranks, p.PID) {
		return []Process{p}
	}
	for _, child := range childrenOf(p.PID, family) {
		found = append(found, listeners(child, sig, family, ranks)...)
	}
	return found
}

func childrenOf(pid int, family []Process) []Process {
	return slices.DeleteFunc(slices.Clone(family), func(p Process) bool { return p.Parent != pid })
}

// Resized tells the job that the size of its output terminal has changed. The real terminal has sent
// the same signal, but before the new size was copied.
func (t *Tree) Resized() {
	for _, p := range t.Processes() {
		if p.Group == unix.Getpgrp() {
			p.Signal(unix.SIGWINCH)
		}
	}
}
