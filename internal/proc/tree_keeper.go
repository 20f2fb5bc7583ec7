package proc

import (
	"context"
	"encoding/gob"
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// startKeeper starts the keeper process, which then waits for its first request.
func (t *Tree) startKeeper() error {
	ourEnd, keeperEnd, err := socketPair()
	if err != nil {
		return err
	}
	defer keeperEnd.Close()
	files := append(childDescriptors(0, t.job.Stdout.Fd(), t.job.Stderr.Fd()), keeperEnd.Fd())
	socketFD := len(files) - 1
	argv := []string{KeeperName, strconv.Itoa(socketFD)}
	pid, err := startSelf(argv, &syscall.ProcAttr{Env: os.Environ(), Files: files})
	if err != nil {
		ourEnd.Close()
		return err
	}
	t.keeper = findChild(pid)
	t.keeperSocket = ourEnd
	t.keeperRequests = gob.NewEncoder(ourEnd)
	return nil
}

// requestStart asks the keeper to start the command, and waits for the answer.
func (t *Tree) requestStart(events *gob.Decoder) error {
	err := t.keeperRequests.Encode(keeperRequest{
		Argv:           t.job.Argv,
		Env:            t.job.Env,
		IgnoredSignals: ignoredAtStart(),
		BlockedSignals: blockedAtStart(),
		TempDir:        t.job.TempDir,
	})
	var answer keeperEvent
	if err == nil {
		err = events.Decode(&answer)
	}
	switch {
	case answer.Started != nil:
		t.command = *answer.Started
		t.inOwnGroup = answer.InOwnGroup
		return nil
	case err != nil:
		return fmt.Errorf("cannot reach the job's keeper: %w", err)
	default:
		return &StartError{Command: t.job.Argv[0], Errno: answer.StartFailed}
	}
}

// followKeeper handles the keeper's events until the job has no process left, or the keeper has been dismissed.
func (t *Tree) followKeeper(events *gob.Decoder) {
	defer close(t.empty)
	defer t.jobControl.end()
	defer ownedChildren.remove(t.command.PID)
	for {
		var event keeperEvent
		if events.Decode(&event) != nil {
			reap(t.keeper.PID, 0)
			if dismissed := t.markKeeperGone(); !dismissed {
				t.replaceKeeper()
			}
			return
		}
		switch {
		case event.Empty:
			go reap(t.keeper.PID, 0)
			return
		case event.Exited != nil:
			t.recordExit(event.Exited.Status)
		case event.Signal != 0:
			t.keeperSignals.add(event.Signal)
		case event.Reaping != 0:
			t.history.recordReapedByKeeper(event.Reaping)
		}
	}
}

func (t *Tree) recordExit(status syscall.WaitStatus) {
	t.status = status
	t.exitTime = time.Now()
	close(t.exited)
}

func (t *Tree) markKeeperDismissed() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.keeperDismissed = true
}

// markKeeperGone records that the keeper has exited early, and reports whether we had told the keeper to exit.
func (t *Tree) markKeeperGone() (dismissed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.keeperIsGone = true
	return t.keeperDismissed
}

// replaceKeeper does the work of a keeper that was killed, until the job has no process left. It waits for single pids
// only, because our other children, such as the tee of a process substitution, are not ours to reap.
func (t *Tree) replaceKeeper() {
	if t.job.Takeover != nil && t.whyCold == nil {
		// The keeper of a warm start is not our child, so reap has not waited until its children have a new parent.
		AwaitExitOf(context.Background(), t.keeper.PID)
		command, err := Find(t.command.PID)
		if err == nil && command.Parent != os.Getpid() && !isClosed(t.exited) {
			t.killJobAdoptedByOther(command)
			return
		}
	}
	const warning = "%s was killed; the job goes on, but it will be left running if stepwatch gets SIGKILL"
	t.job.Warn(fmt.Errorf(warning, KeeperName))
	t.Processes() // This scan finds out which children belong to the job, while their environments can still be read.
	if !isClosed(t.exited) {
		t.recordExit(reap(t.command.PID, 0))
	}
	// One scan can miss a process that forks and exits meanwhile, so several scans in a row must find nothing.
	const emptyScansNeeded = 8
	const pause = 50 * time.Millisecond
	for emptyScans := 0; emptyScans < emptyScansNeeded; {
		left := t.Processes()
		if len(left) == 0 {
			emptyScans++
			continue
		}
		for _, p := range left {
			reap(p.PID, unix.WNOHANG)
		}
		emptyScans = 0
		time.Sleep(pause)
	}
}

// killJobAdoptedByOther kills a warm job whose killed keeper descended from another stepwatch. The job's processes have
// then become that stepwatch's children, so we could neither learn their exit status nor be sure to find them later.
func (t *Tree) killJobAdoptedByOther(command Process) {
	t.job.Warn(fmt.Errorf("%s was killed; killing the job, whose exit status can no longer be read", KeeperName))
	isOfJob := func(p Process) bool { return p.Start >= command.Start && t.wasAdopted(p) && !p.Dead() }
	list := func() []Process { return WithDescendants(filter(readProcessTable()[command.Parent], isOfJob)...) }
	for left := list(); len(left) > 0; left = list() {
		for _, p := range left {
			p.Signal(unix.SIGKILL)
		}
		time.Sleep(longestKillPause)
	}
	t.recordExit(syscall.WaitStatus(unix.SIGKILL))
}

// wasAdopted reports whether one of our children belongs to the job, and so has come to us from a killed keeper.
func (t *Tree) wasAdopted(child Process) bool {
	remembered, _ := t.history.find(child.PID)
	if remembered.start == child.Start || child.PID == t.command.PID {
		return true
	}
	return slices.Contains(Environ(child.PID), t.job.Marker)
}
