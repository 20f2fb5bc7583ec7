package node

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
)

const sharedMemory = "/dev/shm/"

var (
	// segment matches what libraries leave there when they are killed. Whatever else the job has put there
	// may be meant for its next start.
	segment = lazy.Compile(`^(?:nccl-|torch_\d|__KMP_REGISTERED_LIB_|vader_segment\.|sm_segment\.|mpich_shar_|cuda\.shm\.|ucx_shm_)`)
	// maker finds the pid in those that are named after theirs.
	maker = lazy.Compile(`^(?:torch|__KMP_REGISTERED_LIB)_(\d+)_`)
)

// traces is the evidence of which shared memory is an attempt's.
type traces struct {
	older  []string // the files that were there before it
	mapped []string
	pids   []int
}

func segments() (names []string) {
	entries, _ := os.ReadDir(sharedMemory)
	for _, entry := range entries {
		if segment.Matches(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names
}

func (t *traces) newer() []string {
	return slices.DeleteFunc(segments(), func(name string) bool { return slices.Contains(t.older, name) })
}

// noteSharedMemory is the last look at the attempt's processes before they are killed.
func (a *Attempt) noteSharedMemory() {
	if len(a.traces.newer()) == 0 {
		return
	}
	all := a.tree.Processes()
	mapped, _ := a.inspector.Mapped(context.Background(), all, sharedMemory)
	a.polling.Lock()
	defer a.polling.Unlock()
	a.traces.mapped = mapped
	for _, p := range all {
		a.traces.pids = append(a.traces.pids, p.PID)
	}
}

// freeSharedMemory removes a library's segment if it is ours, is newer than the attempt, was mapped by or
// named after one of its processes, and is mapped by no other.
func (a *Attempt) freeSharedMemory(ctx context.Context) {
	a.polling.Lock()
	t := a.traces
	a.polling.Unlock()
	for _, d := range a.census.gone(a.clients(), nil) {
		t.pids = append(t.pids, d.PID)
	}
	owned := slices.DeleteFunc(t.newer(), func(name string) bool {
		var stat unix.Stat_t
		if unix.Lstat(sharedMemory+name, &stat) != nil || int(stat.Uid) != os.Getuid() {
			return true
		}
		pid := -1
		if m := maker().FindStringSubmatch(name); m != nil {
			pid, _ = strconv.Atoi(m[1])
		}
		return !slices.Contains(t.pids, pid) && !slices.Contains(t.mapped, sharedMemory+name)
	})
	if len(owned) == 0 {
		return
	}
	inUse, complete := a.inspector.Mapped(ctx, proc.Own(), sharedMemory)
	for _, name := range owned {
		if path := filepath.Join(sharedMemory, name); complete && !slices.Contains(inUse, path) {
			_ = unix.Unlink(path)
		}
	}
}
