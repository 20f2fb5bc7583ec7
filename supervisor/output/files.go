package output

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"time"

	"stepwatch/internal/guard"
)

const (
	// writeGap is how long the files must stay unchanged for their next change to count as another write.
	writeGap = time.Second
	// scanTimeout is how long a launch or an exit waits for a file server.
	scanTimeout = 2 * time.Second
	// scanSlowdown is the least ratio of the pause after a scan to the scan's duration. It spares a slow file server.
	scanSlowdown = 10
)

// FileWatcher watches the files that match some patterns. It scans them on a goroutine, because a file system can hang.
type FileWatcher struct {
	// scanRequests asks for a scan at once. Each request is a channel that is closed when the scan is done.
	// scanRequests is nil if there are no patterns.
	scanRequests chan chan struct{}

	mu sync.Mutex
	// changed means that a file has appeared or changed since the last call of Changed.
	changed bool
	writes  FileWrites
}

// FileWrites sums up the changes since the watch began.
type FileWrites struct {
	// Count counts the bursts of changes, such as the saves of a checkpoint.
	Count int
	// NewFileExists means that a file with a new name has appeared and is still there.
	NewFileExists bool
	// Last is the time of the newest change, by the file's own modification time.
	Last time.Time
}

type fileState struct {
	size     int64
	modified time.Time
}

// WatchFiles checks the files once per period, until ctx ends. It returns once it knows which files exist.
func WatchFiles(ctx context.Context, patterns []string, period time.Duration) *FileWatcher {
	f := &FileWatcher{}
	if len(patterns) > 0 {
		f.scanRequests = make(chan chan struct{}, 1)
		go f.keepWatching(ctx, patterns, period)
		f.Scan()
	}
	return f
}

// keepWatching starts the watch again after a panic. Without a watch, the job would seem to have stalled.
func (f *FileWatcher) keepWatching(ctx context.Context, patterns []string, period time.Duration) {
	for ctx.Err() == nil {
		if guard.Run("watching the job's files", func() { f.watch(ctx, patterns, period) }) {
			return
		}
		time.Sleep(period)
	}
}

func (f *FileWatcher) watch(ctx context.Context, patterns []string, period time.Duration) {
	initial := statFiles(patterns)
	previous := initial
	pause := period
	for {
		done := make(chan struct{})
		select {
		case done = <-f.scanRequests:
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
		start := time.Now()
		current := statFiles(patterns)
		f.recordChanges(initial, previous, current)
		previous = current
		pause = max(period, scanSlowdown*time.Since(start))
		close(done)
	}
}

// recordChanges compares the current scan with the previous scan, and with the first scan of the watch.
func (f *FileWatcher) recordChanges(initial, previous, current map[string]fileState) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var newestChange time.Time
	f.writes.NewFileExists = false
	for path, state := range current {
		if _, existed := initial[path]; !existed {
			f.writes.NewFileExists = true
		}
		earlier := previous[path]
		if earlier.size == state.size && earlier.modified.Equal(state.modified) {
			continue
		}
		f.changed = true
		if state.modified.After(newestChange) {
			newestChange = state.modified
		}
	}
	if newestChange.IsZero() {
		return
	}
	if newestChange.Sub(f.writes.Last) > writeGap {
		f.writes.Count++
	}
	f.writes.Last = newestChange
}

func statFiles(patterns []string) map[string]fileState {
	states := map[string]fileState{}
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern)
		for _, path := range append(paths, pattern) { // A plain file name may contain brackets.
			if info, err := os.Stat(path); err == nil {
				states[path] = fileState{info.Size(), info.ModTime()}
			}
		}
	}
	return states
}

// Changed reports whether a file has appeared or changed since the last call.
func (f *FileWatcher) Changed() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	changed := f.changed
	f.changed = false
	return changed
}

// Scan checks the files at once, and returns all writes since the watch began. It waits at most scanTimeout.
func (f *FileWatcher) Scan() FileWrites {
	done := make(chan struct{})
	select {
	case f.scanRequests <- done:
		select {
		case <-done:
		case <-time.After(scanTimeout):
		}
	default: // There is nothing to watch, or the last request is still waiting.
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.writes
}
