package node

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
)

const sharedMemoryDir = "/dev/shm"

var (
	// segmentName matches the files that libraries leave in /dev/shm when they are killed. Any other file that the job
	// has put there may be meant for the job's next start.
	segmentName = lazy.Compile(
		`^(?:nccl-|torch_\d|__KMP_REGISTERED_LIB_|vader_segment\.|sm_segment\.|mpich_shar_|cuda\.shm\.|ucx_shm_)`)
	// creatorInName finds the pid in the name of a segment that is named after the process which created it.
	creatorInName = lazy.Compile(`^(?:torch|__KMP_REGISTERED_LIB)_(\d+)_`)
)

// mappingReader lists the files that processes have mapped, as inspect.Inspector does.
type mappingReader interface {
	MappedFiles(ctx context.Context, all []proc.Process, dir string) (paths []string, complete bool)
}

// sharedMemory finds and removes the segments of shared memory that an attempt has left behind.
type sharedMemory struct {
	dir      string
	mappings mappingReader
	// preexisting has the paths of the segments that were there before the attempt.
	preexisting []string

	mu sync.Mutex // guards the fields below
	// mappedAtKill has the paths that the attempt's processes had mapped when they were killed.
	mappedAtKill []string
	// killedPIDs are those processes.
	killedPIDs []int
}

// newSharedMemory must be called before the attempt starts.
func newSharedMemory(dir string, mappings mappingReader) *sharedMemory {
	return &sharedMemory{dir: dir, mappings: mappings, preexisting: listSegments(dir)}
}

func listSegments(dir string) []string {
	var paths []string
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if segmentName.Matches(entry.Name()) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// newSegments lists the segments that have appeared since the attempt started.
func (s *sharedMemory) newSegments() []string {
	isOld := func(path string) bool { return slices.Contains(s.preexisting, path) }
	return slices.DeleteFunc(listSegments(s.dir), isOld)
}

// noteUsers records which segments the attempt's processes use, just before those processes are killed.
func (s *sharedMemory) noteUsers(listProcesses func() []proc.Process) {
	if len(s.newSegments()) == 0 {
		return
	}
	all := listProcesses()
	mapped, _ := s.mappings.MappedFiles(context.Background(), all, s.dir+"/")
	s.mu.Lock()
	defer s.mu.Unlock()
	s.mappedAtKill = mapped
	for _, p := range all {
		s.killedPIDs = append(s.killedPIDs, p.PID)
	}
}

// removeUnused removes the attempt's segments, except those that another process has mapped. It removes none if
// some process cannot be read. rankPIDs has the ranks that have ended, whether or not they were killed.
func (s *sharedMemory) removeUnused(ctx context.Context, rankPIDs []int) {
	segments := s.segmentsOfAttempt(rankPIDs)
	if len(segments) == 0 {
		return
	}
	inUse, complete := s.mappings.MappedFiles(ctx, proc.OfCurrentUser(), s.dir+"/")
	if !complete {
		return
	}
	for _, path := range segments {
		if !slices.Contains(inUse, path) {
			_ = unix.Unlink(path)
		}
	}
}

// segmentsOfAttempt lists this user's new segments that a process of the attempt had mapped, or that are named after
// such a process.
func (s *sharedMemory) segmentsOfAttempt(rankPIDs []int) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	pids := slices.Concat(s.killedPIDs, rankPIDs)
	var paths []string
	for _, path := range s.newSegments() {
		usedByAttempt := slices.Contains(s.mappedAtKill, path) || isNamedAfter(path, pids)
		if usedByAttempt && belongsToThisUser(path) {
			paths = append(paths, path)
		}
	}
	return paths
}

func isNamedAfter(path string, pids []int) bool {
	match := creatorInName().FindStringSubmatch(filepath.Base(path))
	if match == nil {
		return false
	}
	creator, _ := strconv.Atoi(match[1])
	return slices.Contains(pids, creator)
}

func belongsToThisUser(path string) bool {
	var stat unix.Stat_t
	return unix.Lstat(path, &stat) == nil && int(stat.Uid) == os.Getuid()
}
