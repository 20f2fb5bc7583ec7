package node

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"stepwatch/internal/proc"
)

// fakeMappings says that the processes have mapped the files with these names.
type fakeMappings struct {
	names      []string
	incomplete bool
}

func (f *fakeMappings) MappedFiles(_ context.Context, _ []proc.Process, dir string) (paths []string, complete bool) {
	for _, name := range f.names {
		paths = append(paths, filepath.Join(dir, name))
	}
	return paths, !f.incomplete
}

func TestRemoveLeftoverSegments(t *testing.T) {
	const killedPID, crashedPID = 10, 11
	for _, test := range []struct {
		name           string
		file           string
		preexisting    bool
		mappedAtKill   bool
		mappedByOthers bool
		unreadable     bool
		removed        bool
	}{
		{name: "mapped by the job", file: "nccl-a", mappedAtKill: true, removed: true},
		{name: "named after a killed process", file: "torch_10_1", removed: true},
		{name: "named after a crashed rank", file: "__KMP_REGISTERED_LIB_11_0", removed: true},
		{name: "named after another process", file: "torch_100_1"},
		{name: "another job's", file: "nccl-a"},
		{name: "the user's own data", file: "dataset", mappedAtKill: true},
		{name: "older than the attempt", file: "torch_10_1", preexisting: true, mappedAtKill: true},
		{name: "shared with another job", file: "nccl-a", mappedAtKill: true, mappedByOthers: true},
		{name: "some process cannot be read", file: "nccl-a", mappedAtKill: true, unreadable: true},
	} {
		t.Run(test.name, func(t *testing.T) {
			dir := t.TempDir()
			path := filepath.Join(dir, test.file)
			if test.preexisting {
				failOnError(t, os.WriteFile(path, nil, 0o600))
			}
			mappings := &fakeMappings{}
			shm := newSharedMemory(dir, mappings)
			failOnError(t, os.WriteFile(path, nil, 0o600))

			if test.mappedAtKill {
				mappings.names = []string{test.file}
			}
			shm.noteUsers(func() []proc.Process { return []proc.Process{{PID: killedPID}} })
			if !test.mappedByOthers {
				mappings.names = nil
			}
			mappings.incomplete = test.unreadable
			shm.removeUnused(t.Context(), []int{crashedPID})
			if pathExists(path) == test.removed {
				t.Errorf("the file was removed: %v", !test.removed)
			}
		})
	}
}
