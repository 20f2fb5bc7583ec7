package proc

import (
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
)

const (
	// broadcastWindow is how long a sender that signals many processes, one by one, is given to reach all of them.
	broadcastWindow = 100 * time.Millisecond
	// keeperSignalTimeout is how long the keeper may take, on a busy node, to report a signal.
	keeperSignalTimeout = time.Second
)

// IgnoresSignal reports whether sig means nothing to the job, like HUP under nohup: sig was ignored when we started,
// and the command has not installed a handler since. The tree may be nil.
func (t *Tree) IgnoresSignal(sig syscall.Signal) bool {
	if !ignoredAtStart().has(sig) {
		return false
	}
	if t == nil {
		return true
	}
	command, err := Find(t.command.PID)
	return err != nil || command.Ignores(sig)
}

// Forward makes a signal that we have received reach the job exactly once. It blocks for a moment.
//
// The job may have the signal already, in two ways:
//   - The terminal or another process has signalled our process group, which the job usually shares. In that case the
//     witness, which is in the group, has received the signal too.
//   - A scheduler has signalled every process. In that case the keeper, which is outside the group, has received the
//     signal too.
//
// rankPIDs lists the pids of the ranks. It is called only for a signal that does not end the job.
func (t *Tree) Forward(sig syscall.Signal, rankPIDs func() []int) {
	receivedAt := time.Now()
	processes := t.Processes()
	time.Sleep(broadcastWindow)
	sentToOurGroup := t.witness.Load().alsoReceived(sig, receivedAt)

	targets := t.targetsOf(sig, processes, rankPIDs)
	var keeperTimeout time.Duration
	if sentToOurGroup {
		targets = t.missedByGroupSignal(sig, receivedAt, targets, processes)
		// Unless the signal came from the terminal, it may be a scheduler's, which is still on its way to the keeper.
		fromTerminal := t.terminalSignals.consume(sig, receivedAt)
		if !fromTerminal && len(targets) > 0 {
			keeperTimeout = keeperSignalTimeout
		}
	}
	if t.keeperAlsoReceived(sig, receivedAt, keeperTimeout) {
		return
	}
	for _, p := range targets {
		p.Signal(sig)
	}
	killsCommand := slices.ContainsFunc(targets, func(p Process) bool {
		return p.PID == t.command.PID && p.diesOf(sig)
	})
	if killsCommand && !sentToOurGroup {
		t.forwardToNewOrphans(sig, processes)
	}
}

// targetsOf picks from the job's processes those that must get a signal which was aimed at us alone.
func (t *Tree) targetsOf(sig syscall.Signal, processes []Process, rankPIDs func() []int) []Process {
	// The keeper's other children are daemons, which no launcher would signal. Once the command is gone, though, those
	// children are all that is left.
	roots := filter(processes, func(p Process) bool { return p.PID == t.command.PID })
	if len(roots) == 0 {
		roots = childrenOf(t.keeper.PID, processes)
	}
	if EndsJob(sig) {
		return endingSignalTargets(roots, sig, processes)
	}
	var ranks []int
	guard.Run("finding the ranks", func() { ranks = rankPIDs() })
	var targets []Process
	for _, root := range roots {
		found := notificationTargets(root, sig, processes, ranks)
		if len(found) == 0 {
			found = []Process{root}
		}
		targets = append(targets, found...)
	}
	return targets
}

// endingSignalTargets returns the roots, and the children of every target that will die of sig. A process that dies at
// once, as a wrapper script does of TERM, cannot pass the signal on to its children.
func endingSignalTargets(roots []Process, sig syscall.Signal, processes []Process) []Process {
	var targets []Process
	for _, p := range roots {
		targets = append(targets, p)
		if p.diesOf(sig) {
			targets = append(targets, endingSignalTargets(childrenOf(p.PID, processes), sig, processes)...)
		}
	}
	return targets
}

// notificationTargets returns the topmost processes, from root down, that handle sig or are ranks. The launchers above
// those processes would only die of the signal.
func notificationTargets(root Process, sig syscall.Signal, processes []Process, ranks []int) []Process {
	if root.Catches(sig) || slices.Contains(ranks, root.PID) {
		return []Process{root}
	}
	var targets []Process
	for _, child := range childrenOf(root.PID, processes) {
		targets = append(targets, notificationTargets(child, sig, processes, ranks)...)
	}
	return targets
}

// missedByGroupSignal returns the processes that have yet to get a signal which was sent to our process group.
func (t *Tree) missedByGroupSignal(sig syscall.Signal, receivedAt time.Time, targets, processes []Process) []Process {
	ourGroup := unix.Getpgrp()
	jobGroup, jobWitness := t.jobControl.jobGroupAndWitness()
	jobGroupHasSignal := jobWitness.alsoReceived(sig, receivedAt)
	// In these two cases the job's group would be the signalled group if the job ran without stepwatch, so every member
	// of the job's group must get the signal.
	weLeadOurGroup := ourGroup == os.Getpid()
	jobGroupStandsForOurs := jobGroup != 0 && (t.inOwnGroup || weLeadOurGroup)
	return filter(processes, func(p Process) bool {
		switch {
		case p.Group == ourGroup, p.Group == jobGroup && jobGroupHasSignal:
			return false
		case p.Group == jobGroup && jobGroupStandsForOurs:
			return true
		default:
			return containsPID(targets, p.PID)
		}
	})
}

// keeperAlsoReceived reports whether the keeper has just received sig too. It waits up to timeout for the keeper's
// report.
func (t *Tree) keeperAlsoReceived(sig syscall.Signal, receivedAt time.Time, timeout time.Duration) bool {
	const pollPeriod = 10 * time.Millisecond
	start := time.Now()
	for !t.keeperSignals.consume(sig, receivedAt) {
		if time.Since(start) >= timeout {
			return false
		}
		time.Sleep(pollPeriod)
	}
	return true
}

// forwardToNewOrphans signals the children that a wrapper script has started between our scan and the script's death.
func (t *Tree) forwardToNewOrphans(sig syscall.Signal, scanned []Process) {
	select {
	case <-t.exited:
	case <-time.After(keeperSignalTimeout):
	}
	processes := t.Processes()
	newOrphans := filter(childrenOf(t.keeper.PID, processes), func(p Process) bool {
		return !containsPID(scanned, p.PID)
	})
	for _, p := range endingSignalTargets(newOrphans, sig, processes) {
		p.Signal(sig)
	}
}

// NotifyResize sends WINCH to the job, after the size of the job's pseudo-terminal has changed. The real terminal has
// sent the same signal, but before the new size was copied to the pseudo-terminal.
func (t *Tree) NotifyResize() {
	jobGroup, _ := t.jobControl.jobGroupAndWitness()
	for _, p := range t.Processes() {
		if p.Group == unix.Getpgrp() || jobGroup != 0 && p.Group == jobGroup {
			p.Signal(unix.SIGWINCH)
		}
	}
}
