package proc

import (
	"os"
	"slices"
	"syscall"
	"time"

	"stepwatch/internal/guard"

	"golang.org/x/sys/unix"
)

const (
	// echoWindow is how long a sender that signals processes one by one is given to reach the job itself.
	echoWindow = 100 * time.Millisecond
	// keeperWindow is how long the keeper may take to tell of a signal, on a busy node.
	keeperWindow = time.Second
)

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
// The job usually shares our process group, so a signal from the terminal or to the group has reached it
// already; so has one that a scheduler sent to every process. The witness, which is in the group,
// shows the first case, and the keeper, which is not, the second.
//
// ranks lists the pids of the ranks, and is called only for a signal that does not end the job. A signal
// that kills the command outright, as TERM does a wrapper script, is handed on to the children that it leaves.
func (t *Tree) Forward(sig syscall.Signal, ranks func() []int) {
	received := time.Now()
	family := t.Processes()
	time.Sleep(echoWindow)
	toGroup := t.witness.Load().saw(sig, received)

	// Starting at the keeper's children would include daemons, which no launcher would signal. They
	// are all there is, though, once the command has gone.
	roots := slices.DeleteFunc(slices.Clone(family), func(p Process) bool { return p.PID != t.main.PID })
	if len(roots) == 0 {
		roots = childrenOf(t.keeper.PID, family)
	}
	var targets []Process
	if !Ends(sig) {
		var pids []int
		guard.Run("finding the ranks", func() { pids = ranks() })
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
		targets = t.missedByGroupSignal(sig, received, targets, family)
		if !t.fromTerminal.consume(sig, received) && len(targets) > 0 {
			patience = keeperWindow
		}
	}
	if t.keeperSaw(sig, received, patience) {
		return
	}
	for _, p := range targets {
		p.Signal(sig)
	}
	if !toGroup && slices.ContainsFunc(targets, func(p Process) bool { return p.PID == t.main.PID && !p.Catches(sig) && !p.Ignores(sig) }) {
		t.forwardToLatecomers(sig, family)
	}
}

// missedByGroupSignal returns the processes that have yet to get a signal which was sent to our group.
func (t *Tree) missedByGroupSignal(sig syscall.Signal, received time.Time, targets, family []Process) []Process {
	ourGroup := unix.Getpgrp()
	jobGroup, jobWitness := t.jobControl.group()
	jobGroupHasIt := jobWitness.saw(sig, received)
	// In these cases the job would be in the signalled group if it ran without stepwatch, so its whole group
	// must get the signal.
	replacesOurGroup := jobGroup != 0 && (t.separated || ourGroup == os.Getpid())
	return slices.DeleteFunc(slices.Clone(family), func(p Process) bool {
		switch {
		case p.Group == ourGroup, p.Group == jobGroup && jobGroupHasIt:
			return true
		case p.Group == jobGroup && replacesOurGroup:
			return false
		default:
			return !slices.ContainsFunc(targets, func(target Process) bool { return target.PID == p.PID })
		}
	})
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
func (t *Tree) keeperSaw(sig syscall.Signal, received time.Time, patience time.Duration) bool {
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		saw := t.keeperGot.consume(sig, received)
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
	jobGroup, _ := t.jobControl.group()
	for _, p := range t.Processes() {
		if p.Group == unix.Getpgrp() || jobGroup != 0 && p.Group == jobGroup {
			p.Signal(unix.SIGWINCH)
		}
	}
}
