package proc

// Go's linker tests its own flags on a trivial program, which has no __wrap_main. That test would fail, and the
// linker would drop its flags, unless unresolved symbols are allowed. go-nvml needs them allowed too.

// #cgo LDFLAGS: -pthread -Wl,--wrap=main -Wl,--wrap=pthread_create -Wl,--unresolved-symbols=ignore-in-object-files
// #include <stdbool.h>
// const char *stepwatch_user_gomaxprocs(void);
// int stepwatch_reserve_threads(int count);
// bool stepwatch_threads_are_scarce(void);
import "C"

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// This many threads are started in advance, in case the job later uses up the process limit.
	supervisorReservedThreads = 8
	keeperReservedThreads     = 4

	// minDescriptors is the least ulimit -n under which a small job can be watched.
	minDescriptors = 64
)

// GOMAXPROCS must be restored before any init function runs, because some init functions start children. Variables are
// initialized before those functions.
var _ = restoreGOMAXPROCS()

// restoreGOMAXPROCS replaces the GOMAXPROCS that limits.c has given to the runtime with the user's own setting.
func restoreGOMAXPROCS() error {
	userSetting := C.stepwatch_user_gomaxprocs()
	if userSetting == nil {
		return os.Unsetenv("GOMAXPROCS")
	}
	return os.Setenv("GOMAXPROCS", C.GoString(userSetting))
}

// PrepareSupervisor checks ulimit -n and reserves threads. Its error names the limit that is too low.
func PrepareSupervisor() error {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	if err == nil && limit.Max < minDescriptors {
		return fmt.Errorf("cannot run under ulimit -n %d: it needs %d; raise the limit, or set it inside the command",
			limit.Max, minDescriptors)
	}
	return reserveThreads(supervisorReservedThreads)
}

// PrepareKeeper reserves the keeper's threads. Its error names the limit that is too low.
func PrepareKeeper() error { return reserveThreads(keeperReservedThreads) }

func reserveThreads(count int) error {
	errno := C.stepwatch_reserve_threads(C.int(count))
	if errno != 0 {
		return fmt.Errorf("cannot start a thread (%w): raise ulimit -u, or the container's limit on processes",
			syscall.Errno(errno))
	}
	return nil
}

// threadsAreScarce reports whether the process limit has made us use most of the reserved threads.
func threadsAreScarce() bool { return bool(C.stepwatch_threads_are_scarce()) }
