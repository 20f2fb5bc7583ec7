// Package coredump finds out which GPU kernels a process is running, by means of CUDA's user-triggered core dump.
//
// Arm (arm.go) sets the variables that make the CUDA driver open a trigger pipe. Dumper.Dump (dump.go) writes to that
// pipe and receives the dump, in which ReadKernels (kernels.go) finds the names. A dump ends all of the process's work
// on the GPU, so it is only for a job that is about to be killed.
package coredump

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"stepwatch/internal/envlist"
	"stepwatch/internal/guard"
	"stepwatch/internal/procfs"
)

const (
	pipeVariable = "CUDA_COREDUMP_PIPE"
	fileVariable = "CUDA_COREDUMP_FILE"

	// pipeFolder holds the trigger pipes. CUDA cannot create a context if it cannot make its pipe, and the job may
	// carry its variables into a container or to another node. So the pipes are not in a folder of stepwatch's own, but
	// in /dev/shm, which is writable even in a container with a read-only root.
	pipeFolder = "/dev/shm"
	// namePrefix begins with a dot, so that "rm -rf /dev/shm/*" leaves the pipes alone.
	namePrefix = ".stepwatch.cuda-"

	// oldestDriver is the first release that knows all the flags in fixedSettings. An older driver prints a warning, or
	// dumps the whole of the GPU's memory.
	oldestDriver = 550
	// defaultMPSFolder exists on a node that runs the Multi-Process Service.
	defaultMPSFolder = "/tmp/nvidia-mps"
)

// fixedSettings are the variables that have the same value for all jobs. Without skip_abort, the driver would abort the
// process after the dump, and the operating system might then write a core file of many gigabytes.
var fixedSettings = []string{
	"CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1",
	"CUDA_COREDUMP_GENERATION_FLAGS=skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory," +
		"skip_local_memory,skip_constbank_memory,skip_abort",
}

// Dumper takes the dumps of the processes that have got their environment from one call of Arm.
type Dumper struct {
	// prefix begins all of the Dumper's paths. Followed by a pid, it is the path of a trigger pipe.
	prefix string
	// dumpFolder is where the driver writes. An armed driver also dumps at every exception on the GPU, and that cannot
	// be switched off. So the folder exists only during Dump, and other users cannot guess its name.
	dumpFolder string
	// lock tells other stepwatches that the pipes are in use.
	lock *os.File
	// closing is closed by Close, and restorerDone once no pipe will be restored any more.
	closing, restorerDone chan struct{}
	closeOnce             sync.Once
}

// Arm returns environ with the variables that allow a dump, and the Dumper for them. If the job must not be armed, the
// error says why, and environ is returned unchanged.
func Arm(environ []string) ([]string, *Dumper, error) {
	err := checkNode(environ, procfs.NVIDIADriverRelease())
	if err != nil {
		return environ, nil, err
	}
	return armIn(pipeFolder, environ)
}

// checkNode returns an error if a dump could do harm. driverRelease is 0 if it is unknown.
func checkNode(environ []string, driverRelease int) error {
	if driverRelease != 0 && driverRelease < oldestDriver {
		return fmt.Errorf("cannot arm CUDA's core dump: driver %d is older than %d", driverRelease, oldestDriver)
	}
	_, err := os.Stat(defaultMPSFolder)
	if err == nil || envlist.Get(environ, "CUDA_MPS_PIPE_DIRECTORY") != "" {
		return errors.New("cannot arm CUDA's core dump: under MPS, a dump could end the kernels of other jobs")
	}
	return nil
}

func armIn(folder string, environ []string) ([]string, *Dumper, error) {
	if slices.ContainsFunc(environ, isCoreDumpSetting) {
		return environ, nil, errors.New("cannot arm CUDA's core dump: the environment already sets its variables")
	}
	removeAbandoned(folder)
	prefix := filepath.Join(folder, namePrefix+randomWord()+".")
	lock, err := createLock(prefix)
	if err != nil {
		return environ, nil, err
	}
	d := &Dumper{
		prefix:       prefix,
		dumpFolder:   prefix + "dumps-" + randomWord(),
		lock:         lock,
		closing:      make(chan struct{}),
		restorerDone: make(chan struct{}),
	}
	guard.Go("restoring CUDA's trigger pipes", d.restoreUntilClosed)
	paths := []string{pipeVariable + "=" + d.prefix + "%p", fileVariable + "=" + d.dumpPattern()}
	return slices.Concat(environ, fixedSettings, paths), d, nil
}

// dumpPattern returns the value of fileVariable.
func (d *Dumper) dumpPattern() string { return filepath.Join(d.dumpFolder, "%p") }

func randomWord() string { return rand.Text()[:16] }

// isCoreDumpSetting reports whether an entry of an environment sets any of CUDA's variables for core dumps.
func isCoreDumpSetting(entry string) bool {
	name, _, _ := strings.Cut(entry, "=")
	return strings.HasPrefix(name, "CUDA_") && strings.Contains(name, "COREDUMP")
}

// UnsetInherited removes from this process's environment what an outer stepwatch has armed. Those variables would
// otherwise be taken for the user's, and would reach the CUDA probe.
func UnsetInherited() {
	isOurPath := func(path string) bool { return strings.HasPrefix(path, filepath.Join(pipeFolder, namePrefix)) }
	if !isOurPath(os.Getenv(pipeVariable)) {
		return
	}
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		if slices.Contains(fixedSettings, entry) || isCoreDumpSetting(entry) && isOurPath(value) {
			_ = os.Unsetenv(name)
		}
	}
}
