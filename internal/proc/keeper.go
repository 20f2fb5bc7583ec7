package proc

import (
	"encoding/gob"
	"errors"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// KeeperName is the keeper's argv[0]. The name avoids the word "stepwatch", and the job's arguments travel over a
// socket, so that a pkill which is aimed at stepwatch or at the job does not match the keeper.
const KeeperName = "sw-keeper"

// keeperRequest is a message from the supervisor to the keeper. The first request starts the job. A second request sets
// only Release. If the socket closes without that second request, the keeper ends the job.
type keeperRequest struct {
	Argv []string
	Env  []string
	// IgnoredSignals and BlockedSignals are the signal settings that the job inherits.
	IgnoredSignals signalSet
	BlockedSignals signalSet
	// TempDir is a folder that the keeper removes if the supervisor dies.
	TempDir string
	// ForkedCommand is the pid of a fork of the standby, which is the keeper's child already. The keeper then starts
	// nothing.
	ForkedCommand int
	// Release tells the keeper to exit, and to leave the remaining processes running.
	Release bool
}

// keeperEvent is a message from the keeper to the supervisor. The first event has Started or StartFailed. Only one
// field is set, except that InOwnGroup accompanies Started.
type keeperEvent struct {
	// Started is the command's process.
	Started *Process
	// InOwnGroup means that the command was started in a process group of its own.
	InOwnGroup bool
	// StartFailed is the reason why the command could not be executed.
	StartFailed syscall.Errno
	// Signal is a signal that the keeper has received.
	Signal syscall.Signal
	// Reaping is the pid of a process that the keeper is about to reap.
	Reaping int
	// Exited says how the command has ended.
	Exited *commandExit
	// Empty means that the job has no process left.
	Empty bool
}

// commandExit wraps a wait status, because gob would decode a pointer to the status 0 as nil.
type commandExit struct {
	Status syscall.WaitStatus
}

// KeeperMain is the keeper's main function. The only argument is the descriptor of the socket to the supervisor. The
// function returns once the job has no process left, or the supervisor has released the job.
func KeeperMain(args []string) error {
	if len(args) != 1 {
		return errors.New(KeeperName + " is started by stepwatch only")
	}
	socketFD, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	SetProcessName(KeeperName)
	unix.CloseOnExec(socketFD)
	socket := os.NewFile(uintptr(socketFD), "control")
	requests := gob.NewDecoder(socket)
	events := gob.NewEncoder(socket)
	var job keeperRequest
	if err := requests.Decode(&job); err != nil {
		return err
	}

	signals := make(chan syscall.Signal, 16)
	receiver, err := newSignalReceiver(func(received receivedSignal) { signals <- received.signal })
	if err != nil {
		return err
	}
	receiver.catchForwardedSignals()

	stopWatching := exitIfSupervisorDies(socketFD, job.TempDir)
	inOwnGroup := job.ForkedCommand == 0 && needsOwnGroup(job.Argv)
	command, err := startCommand(job, inOwnGroup)
	stopWatching()
	if err != nil {
		return events.Encode(keeperEvent{StartFailed: errnoOf(err, unix.EINVAL)})
	}
	// startCommand has ignored the signals that the job had to inherit as ignored, so those must be caught again.
	receiver.catchForwardedSignals()
	_ = events.Encode(keeperEvent{Started: &command, InOwnGroup: inOwnGroup})

	go func() {
		for sig := range signals {
			_ = events.Encode(keeperEvent{Signal: sig})
		}
	}()
	if supervisorIsGone := keepJob(command.PID, requests, events); supervisorIsGone {
		return os.RemoveAll(job.TempDir)
	}
	return nil
}

// keepJob reaps the job's processes until none is left or the job is released. If the supervisor goes away first,
// keepJob ends the job.
func keepJob(commandPID int, requests *gob.Decoder, events *gob.Encoder) (supervisorIsGone bool) {
	released := make(chan struct{})
	disconnected := make(chan struct{})
	go func() {
		var request keeperRequest
		if requests.Decode(&request) == nil && request.Release {
			close(released)
		} else {
			close(disconnected)
		}
	}()
	empty := make(chan struct{})
	go func() {
		reapJob(commandPID, events)
		close(empty)
	}()

	select {
	case <-released:
		return false
	case <-empty:
		return events.Encode(keeperEvent{Empty: true}) != nil
	case <-disconnected:
		endOwnDescendants(empty)
		return true
	}
}

// exitIfSupervisorDies ends the keeper and the keeper's child if the supervisor goes away before stop is called. A hung
// file system can block the search of PATH, or the exec, and the job must not start when that hang ends.
func exitIfSupervisorDies(socketFD int, tempDir string) (stop func()) {
	const period = 100 * time.Millisecond
	stopped := make(chan struct{})
	go func() {
		for {
			select {
			case <-stopped:
				return
			case <-time.After(period):
			}
			hangups, _ := unix.Poll([]unix.PollFd{{Fd: int32(socketFD), Events: unix.POLLRDHUP}}, 0)
			if hangups > 0 {
				for _, child := range readProcessTable()[os.Getpid()] {
					child.Signal(unix.SIGKILL)
				}
				_ = os.RemoveAll(tempDir)
				os.Exit(0)
			}
		}
	}()
	return func() { stopped <- struct{}{} }
}

// startCommand starts the command, in the supervisor's process group unless inOwnGroup is set. The keeper then leaves
// the supervisor's group, and closes its copies of the job's descriptors.
func startCommand(job keeperRequest, inOwnGroup bool) (Process, error) {
	if err := becomeSubreaper(); err != nil {
		return Process{}, err
	}
	if job.ForkedCommand != 0 {
		leaveSupervisorGroup()
		return findChild(job.ForkedCommand), nil
	}
	for sig := syscall.Signal(1); sig <= lastSignal; sig++ {
		// With CHLD ignored, the kernel would discard the command's exit status.
		if job.IgnoredSignals.has(sig) && sig != unix.SIGCHLD {
			signal.Ignore(sig)
		}
	}
	files := childDescriptors(0, 1, 2)
	attr := &syscall.ProcAttr{Env: job.Env, Files: files, Sys: &syscall.SysProcAttr{Setpgid: inOwnGroup}}
	var pid int
	var err error
	withSignalMask(job.BlockedSignals, func() {
		pid, err = startLikeShell(job.Argv, attr)
	})
	if err != nil {
		return Process{}, err
	}
	leaveSupervisorGroup()
	redirectToDevNull(files)
	return findChild(pid), nil
}

// leaveSupervisorGroup moves the keeper to where a KILL for the supervisor's process group misses the keeper.
//
// On a terminal the keeper stays in the session. Otherwise a group that the job makes would be an orphaned process
// group. In such a group a read from the terminal fails at once, instead of waiting until the supervisor has put the
// group in the foreground.
func leaveSupervisorGroup() {
	tty := openTerminal()
	defer tty.close()
	if tty.exists() {
		_ = unix.Setpgid(0, 0)
	} else {
		_, _ = unix.Setsid()
	}
}

// redirectToDevNull makes the given descriptors refer to /dev/null, so that the keeper holds no pipe of the job's open.
func redirectToDevNull(files []uintptr) {
	devNull, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	for _, fd := range files {
		if fd != closedFD {
			_ = unix.Dup3(devNull, int(fd), 0)
		}
	}
}

// reapJob reaps children until there are none. A subreaper without children has no descendants at all.
func reapJob(commandPID int, events *gob.Encoder) {
	for {
		pid, found := awaitAnyExit()
		if !found {
			return
		}
		// The pid is reported before it is reaped. The supervisor can then always identify the sender of a signal,
		// either in /proc or from this event.
		_ = events.Encode(keeperEvent{Reaping: pid})
		status := reap(pid, unix.WALL)
		if pid == commandPID {
			_ = events.Encode(keeperEvent{Exited: &commandExit{Status: status}})
			commandPID = 0 // Another process may get the same pid.
		}
	}
}
