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

// groupPeriod is how often a job on a terminal is checked for a change of its process group.
const groupPeriod = 50 * time.Millisecond

// jobControl makes a job that is not in our process group behave as if it were. The user's shell knows
// only our group: it gives that group the terminal, and waits for us to stop. So we lend the terminal to
// the job's group, and pass stops and the terminal's signals between the two groups.
//
// While the job stays in our group, the kernel does all of that.
type jobControl struct {
	tree *Tree

	mu       sync.Mutex
	terminal terminal
	// jobGroup is the job's process group and witness is in it, once the job has left our group.
	jobGroup int
	witness  *witness
	// lends means that the job's group gets the terminal whenever the shell gives it to ours.
	lends bool
	over  bool
}

// start begins to follow the job, until end is called.
func (c *jobControl) start() {
	c.mu.Lock()
	c.terminal = openTerminal()
	needed := c.terminal.exists() || c.tree.separated
	c.mu.Unlock()
	if needed {
		c.check()
		go c.follow()
	}
}

func (c *jobControl) follow() {
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, unix.SIGCONT)
	defer signal.Stop(continued)
	var ticks <-chan time.Time
	if c.terminal.exists() {
		ticks = time.Tick(groupPeriod)
	}
	for {
		select {
		case <-ticks:
			c.check()
		case <-continued:
			c.mu.Lock()
			c.resume()
			c.mu.Unlock()
		case <-c.tree.empty:
			return
		}
	}
}

// check notices that the command has changed its group, or the way in which it takes Ctrl-Z.
func (c *jobControl) check() {
	c.mu.Lock()
	defer c.mu.Unlock()
	main, err := Find(c.tree.main.PID)
	if c.over || err != nil || main.Start != c.tree.main.Start || main.Dead() {
		return
	}
	if c.jobGroup == 0 && main.Group == main.PID && inOurSession(main.PID) {
		c.joinJobGroup(main.Group)
	}
	r := supervisorReceiver.Load()
	if r != nil && (c.jobGroup != 0 || main.Ignores(unix.SIGTSTP) || hasNoShell()) {
		r.catch(unix.SIGTSTP)
	} else {
		restore(unix.SIGTSTP)
	}
}

// joinJobGroup starts a witness in the job's new process group, and lends that group the terminal if no other
// process needs it. It needs the lock.
func (c *jobControl) joinJobGroup(group int) {
	c.jobGroup = group
	c.witness = startWitness(group, c.observeJobGroup)
	if !c.terminal.exists() {
		return
	}
	// We must be able to write to the terminal, and to take it back, while it is lent.
	ignore(unix.SIGTTIN)
	ignore(unix.SIGTTOU)
	// Another process of our group, such as a pager, may need the terminal more. The job then gets it only
	// when it asks.
	c.lends = !sharesOurGroup()
	// The kernel may already have stopped the job for using the terminal. Continue the job, so that it tries
	// again and the new witness sees the signal.
	c.resume()
}

// group returns the job's own process group and the witness in it, or 0 and nil.
func (c *jobControl) group() (int, *witness) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.jobGroup, c.witness
}

// observeJobGroup is the observer of the witness in the job's group.
func (c *jobControl) observeJobGroup(a arrival) bool {
	switch {
	case a.sender == os.Getpid() || a.signal == unix.SIGCONT:
		return false
	case a.signal == unix.SIGKILL:
		if c.tree.separated {
			c.noteWrapperGroupKill(a)
		}
		return false
	case a.signal == unix.SIGTERM && c.tree.separated:
		c.noteWrapperGroupKill(a)
		return false
	case !a.fromKernel:
		if c.tree.noteGroupKill(a) || !c.tree.separated || !c.tree.isSender(a) {
			return false
		}
		// The job has signalled its own group, which would be ours had we not separated the job. So send the
		// signal to our group too.
	case a.signal == unix.SIGTTIN || a.signal == unix.SIGTTOU:
		c.jobNeedsTerminal(a.signal)
		return false
	}
	_ = unix.Kill(0, a.signal)
	return true
}

// noteWrapperGroupKill records a TERM or a KILL to the job's separate group as the wrapper's "kill 0". A sender
// such as /bin/kill may already have exited, so an unknown sender is taken to be the command.
func (c *jobControl) noteWrapperGroupKill(a arrival) {
	if !c.tree.isSender(a) {
		a.sender = c.tree.main.PID
	}
	c.tree.rememberGroupKill(a)
}

// jobNeedsTerminal handles the signal by which the kernel has stopped the job for using the terminal.
func (c *jobControl) jobNeedsTerminal(sig syscall.Signal) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.over {
		return
	}
	c.lends = true
	if foreground := c.terminal.foreground(); foreground == unix.Getpgrp() || foreground == c.jobGroup {
		c.resume()
		return
	}
	// We are in the background, so the shell must see us stop as the job has.
	_ = unix.Kill(0, sig)
	raise(sig)
}

// ourGroupNeedsTerminal takes the terminal back for a process, such as a pager, that was stopped for using it.
func (c *jobControl) ourGroupNeedsTerminal() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.over && c.jobGroup != 0 && c.terminal.foreground() == c.jobGroup {
		c.lends = false
		c.terminal.giveTo(unix.Getpgrp())
		_ = unix.Kill(0, unix.SIGCONT)
	}
}

// suspend handles a TSTP that has reached us.
func (c *jobControl) suspend(a arrival) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.over && c.jobGroup != 0 && a.sender != os.Getpid() {
		_ = unix.Kill(-c.jobGroup, unix.SIGTSTP)
	}
	main, err := Find(c.tree.main.PID)
	switch {
	case hasNoShell():
		// Without us the kernel would have discarded the signal, since nobody could continue the job. The
		// pause lets a job that has a handler stop itself first.
		time.Sleep(echoWindow)
		_ = unix.Kill(0, unix.SIGCONT)
	case err == nil && !main.Dead() && !main.Ignores(unix.SIGTSTP):
		raise(unix.SIGTSTP)
	}
}

// resume continues the job's group, in the foreground if ours is there. It needs the lock.
func (c *jobControl) resume() {
	if c.over || c.jobGroup == 0 {
		return
	}
	if c.lends && c.terminal.foreground() == unix.Getpgrp() {
		c.terminal.giveTo(c.jobGroup)
	}
	_ = unix.Kill(-c.jobGroup, unix.SIGCONT)
}

// end takes the terminal back from the job, whether we have lent it or the job has taken it.
func (c *jobControl) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.over {
		return
	}
	c.over = true
	foreground := c.terminal.foreground()
	if _, belongsToJob := c.tree.seenProcesses.find(foreground); belongsToJob {
		c.terminal.giveTo(unix.Getpgrp())
	}
	c.terminal.close()
	for _, sig := range []syscall.Signal{unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU} {
		restore(sig)
	}
}

// sharesOurGroup reports whether our process group has processes that are neither ours nor the job's, such as
// the script that has called us or the rest of our pipeline.
func sharesOurGroup() bool {
	us := os.Getpid()
	if unix.Getpgrp() != us {
		return true
	}
	for _, siblings := range readTable() {
		for _, p := range siblings {
			if p.Group == us && p.PID != us && !slices.Contains(Ancestors(p.PID), us) {
				return true
			}
		}
	}
	return false
}

func inOurSession(pid int) bool {
	ours, _ := unix.Getsid(0)
	theirs, err := unix.Getsid(pid)
	return err == nil && theirs == ours
}

// hasNoShell reports whether our group is the first of its session, as under "ssh -t" and "docker run -t".
func hasNoShell() bool {
	session, _ := unix.Getsid(0)
	return session == unix.Getpgrp()
}
