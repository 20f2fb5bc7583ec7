package proc

import (
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// groupCheckPeriod is how often a job on a terminal is checked for a change of its process group.
const groupCheckPeriod = 50 * time.Millisecond

// jobControl makes a job outside our process group behave as if it were inside. The user's shell knows only our group:
// the shell gives the terminal to our group, and waits for us to stop. So we lend the terminal to the job's group, and
// pass stops and the terminal's signals between the two groups.
//
// While the job stays in our group, the kernel does all of that work.
type jobControl struct {
	tree *Tree

	mu       sync.Mutex
	terminal terminal
	// jobGroup is the job's process group once the job has left ours. Until then it is 0.
	jobGroup int
	// jobWitness is the witness in jobGroup.
	jobWitness *witness
	// lendsTerminal means that the job's group gets the terminal whenever the shell gives the terminal to our group.
	lendsTerminal bool
	// ended means that end has been called.
	ended bool
}

// start begins to follow the job. It does nothing for a job in our group that has no terminal.
func (c *jobControl) start() {
	c.mu.Lock()
	c.terminal = openTerminal()
	needed := c.terminal.exists() || c.tree.inOwnGroup
	c.mu.Unlock()
	if needed {
		c.checkCommand()
		go c.followJob()
	}
}

// followJob checks the command regularly, and continues the job whenever we are continued.
func (c *jobControl) followJob() {
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, unix.SIGCONT)
	defer signal.Stop(continued)
	var ticks <-chan time.Time
	if c.terminal.exists() {
		ticks = time.Tick(groupCheckPeriod)
	}
	for {
		select {
		case <-ticks:
			c.checkCommand()
		case <-continued:
			c.mu.Lock()
			c.continueJob()
			c.mu.Unlock()
		case <-c.tree.empty:
			return
		}
	}
}

// checkCommand notices when the command has changed its process group, or its reaction to Ctrl-Z.
func (c *jobControl) checkCommand() {
	c.mu.Lock()
	defer c.mu.Unlock()
	command, err := Find(c.tree.command.PID)
	if c.ended || err != nil || command.Start != c.tree.command.Start || command.Dead() {
		return
	}
	leadsGroup := command.Group == command.PID
	if c.jobGroup == 0 && leadsGroup && isInOurSession(command.PID) {
		c.followJobGroup(command.Group)
	}
	// The default action of TSTP is right only if the job stops along with us, and a shell can continue both.
	receiver := supervisorReceiver.Load()
	if receiver != nil && (c.jobGroup != 0 || command.Ignores(unix.SIGTSTP) || hasNoShell()) {
		receiver.catch(unix.SIGTSTP)
	} else {
		restoreSignal(unix.SIGTSTP)
	}
}

// followJobGroup starts a witness in the job's new process group, and lends the terminal to that group if no other
// process needs the terminal. The caller holds the lock.
func (c *jobControl) followJobGroup(group int) {
	c.jobGroup = group
	c.jobWitness = startWitness(group, c.onSignalToJobGroup)
	if !c.terminal.exists() {
		return
	}
	// While the terminal is lent, we must be able to write to it, and to take it back.
	ignoreSignal(unix.SIGTTIN)
	ignoreSignal(unix.SIGTTOU)
	// Another process of our group, such as a pager, may need the terminal more. The job then gets the terminal only
	// when the job tries to use it.
	c.lendsTerminal = !ourGroupHasForeignProcesses()
	// The kernel may already have stopped the job for using the terminal. Once continued, the job tries again, and the
	// new witness sees the signal.
	c.continueJob()
}

// jobGroupAndWitness returns the job's own process group and the witness in that group, or 0 and nil.
func (c *jobControl) jobGroupAndWitness() (int, *witness) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.jobGroup, c.jobWitness
}

// onSignalToJobGroup is the signalObserver of the witness in the job's group. It repeats to our group each signal that
// would have reached our group if the job were in it.
func (c *jobControl) onSignalToJobGroup(received receivedSignal) (addToLog bool) {
	sig := received.signal
	switch {
	case received.sender == os.Getpid() || sig == unix.SIGCONT:
		return false
	case c.tree.inOwnGroup && (sig == unix.SIGKILL || sig == unix.SIGTERM):
		c.recordWrapperGroupKill(received)
		return false
	case sig == unix.SIGKILL:
		return false
	case !received.fromKernel:
		if c.tree.detectGroupKill(received) || !c.tree.inOwnGroup || !c.tree.wasSentByJob(received) {
			return false
		}
		// The job has signalled its own group, which would be our group if the keeper had not given the job another.
		signalOurGroup(sig)
		return true
	case sig == unix.SIGTTIN || sig == unix.SIGTTOU:
		c.onJobNeedsTerminal(sig)
		return false
	default:
		// The signal comes from the terminal, as Ctrl-C does.
		signalOurGroup(sig)
		return true
	}
}

// recordWrapperGroupKill records a TERM or a KILL to the job's own group as the wrapper script's "kill 0". A sender
// such as /bin/kill may already have exited, so an unknown sender is taken to be the command.
func (c *jobControl) recordWrapperGroupKill(received receivedSignal) {
	if !c.tree.wasSentByJob(received) {
		received.sender = c.tree.command.PID
	}
	c.tree.recordGroupKill(received)
}

// onJobNeedsTerminal handles the TTIN or TTOU by which the kernel has stopped the job for using the terminal.
func (c *jobControl) onJobNeedsTerminal(sig syscall.Signal) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return
	}
	c.lendsTerminal = true
	foreground := c.terminal.foregroundGroup()
	if foreground == unix.Getpgrp() || foreground == c.jobGroup {
		c.continueJob()
		return
	}
	// We are in the background, so the shell must see us stop as the job has. We ignore sig, and so have to raise it.
	signalOurGroup(sig)
	raise(sig)
}

// onOurGroupNeedsTerminal takes the terminal back for a process of our group, such as a pager, that the kernel has
// stopped for using the terminal.
func (c *jobControl) onOurGroupNeedsTerminal() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ended && c.jobGroup != 0 && c.terminal.foregroundGroup() == c.jobGroup {
		c.lendsTerminal = false
		c.terminal.setForegroundGroup(unix.Getpgrp())
		signalOurGroup(unix.SIGCONT)
	}
}

// suspend handles a TSTP that has reached us. It passes the signal to the job's group, and stops us if the job stops.
func (c *jobControl) suspend(received receivedSignal) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A TSTP that we have sent ourselves is the repetition of one that the job's group already has.
	if !c.ended && c.jobGroup != 0 && received.sender != os.Getpid() {
		_ = unix.Kill(-c.jobGroup, unix.SIGTSTP)
	}
	command, err := Find(c.tree.command.PID)
	switch {
	case hasNoShell():
		// Without us the kernel would have discarded the signal, because nobody could continue the job. The pause lets
		// a job that has a handler stop itself first.
		time.Sleep(broadcastWindow)
		signalOurGroup(unix.SIGCONT)
	case err == nil && !command.Dead() && !command.Ignores(unix.SIGTSTP):
		raise(unix.SIGTSTP)
	}
}

// continueJob continues the job's group, in the foreground if our group is there. The caller holds the lock.
func (c *jobControl) continueJob() {
	if c.ended || c.jobGroup == 0 {
		return
	}
	if c.lendsTerminal && c.terminal.foregroundGroup() == unix.Getpgrp() {
		c.terminal.setForegroundGroup(c.jobGroup)
	}
	_ = unix.Kill(-c.jobGroup, unix.SIGCONT)
}

// end takes the terminal back from the job, whether we have lent the terminal or the job has taken it.
func (c *jobControl) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return
	}
	c.ended = true
	// The id of a process group is the pid of the group's leader.
	if _, belongsToJob := c.tree.history.find(c.terminal.foregroundGroup()); belongsToJob {
		c.terminal.setForegroundGroup(unix.Getpgrp())
	}
	c.terminal.close()
	for _, sig := range []syscall.Signal{unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU} {
		restoreSignal(sig)
	}
}

// ourGroupHasForeignProcesses reports whether our process group has processes that are neither ours nor the job's, such
// as the script that has called us or the rest of our pipeline.
func ourGroupHasForeignProcesses() bool {
	ourPID := os.Getpid()
	if unix.Getpgrp() != ourPID {
		return true
	}
	for _, siblings := range readProcessTable() {
		for _, p := range siblings {
			if p.Group == ourPID && p.PID != ourPID && !slices.Contains(Ancestors(p.PID), ourPID) {
				return true
			}
		}
	}
	return false
}

func isInOurSession(pid int) bool {
	ourSession, _ := unix.Getsid(0)
	session, err := unix.Getsid(pid)
	return err == nil && session == ourSession
}

// hasNoShell reports whether our group is the first of its session, as under "ssh -t" and "docker run -t". There is
// then no shell that could continue a stopped job.
func hasNoShell() bool {
	session, _ := unix.Getsid(0)
	return session == unix.Getpgrp()
}
