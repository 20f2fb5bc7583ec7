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
	// settling is how long a file must rest for its next change to be another write.
	settling = time.Second
	// scanPatience is how long a launch or an exit waits for a file server.
	scanPatience = 2 * time.Second
)

// Files watches the files that match some patterns. That happens on a goroutine, since a file system can hang.
type Files struct {
	requests chan chan struct{}

	mu      sync.Mutex
	changed bool
	writes  Writes
}

// Writes sums up the changes since the watch began.
type Writes struct {
	Count int
	// New means that a name has appeared and is still there.
	New bool
	// Last is the time of the newest change, by the file's own stamp.
	Last time.Time
}

type fileState struct {
	size     int64
	modified time.Time
}

// WatchFiles checks the files once per period, until ctx ends. It returns once it knows those that exist.
func WatchFiles(ctx context.Context, patterns []string, period time.Duration) *Files {
	f := &Files{}
	if len(patterns) > 0 {
		f.requests = make(chan chan struct{}, 1)
		go f.keepWatching(ctx, patterns, period)
		f.Scan()
	}
	return f
}

// keepWatching begins again after a panic, since a watch that has ended would look like a stall.
func (f *Files) keepWatching(ctx context.Context, patterns []string, period time.Duration) {
	for ctx.Err() == nil && !guard.Run("watching the job's files", func() { f.watch(ctx, patterns, period) }) {
		time.Sleep(period)
	}
}

func (f *Files) watch(ctx context.Context, patterns []string, period time.Duration) {
	first := statFiles(patterns)
	for before, pause := first, period; ; {
		scanned := make(chan struct{})
		select {
		case scanned = <-f.requests:
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
		start := time.Now()
		now := statFiles(patterns)
		f.compare(first, before, now)
		before, pause = now, max(period, 10*time.Since(start)) // go easy on a slow file server
		close(scanned)
	}
}

func (f *Files) compare(first, before, now map[string]fileState) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var newest time.Time
	f.writes.New = false
	for path, state := range now {
		_, old := first[path]
		f.writes.New = f.writes.New || !old
		if earlier := before[path]; earlier.size != state.size || !earlier.modified.Equal(state.modified) {
			if f.changed = true; state.modified.After(newest) {
				newest = state.modified
			}
		}
	}
	if !newest.IsZero() {
		if newest.Sub(f.writes.Last) > settling {
			f.writes.Count++
		}
		f.writes.Last = newest
	}
}

func statFiles(patterns []string) map[string]fileState {
	states := map[string]fileState{}
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern)
		for _, path := range append(paths, pattern) { // a plain name may have brackets in it
			if info, err := os.Stat(path); err == nil {
				states[path] = fileState{info.Size(), info.ModTime()}
			}
		}
	}
	return states
}

// Changed reports whether a file has appeared or changed since the last call.
func (f *Files) Changed() (changed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	changed, f.changed = f.changed, false
	return changed
}

// Scan looks at the files now, and returns all that has been written.
func (f *Files) Scan() Writes {
	scanned := make(chan struct{})
	select {
	case f.requests <- scanned:
		select {
		case <-scanned:
		case <-time.After(scanPatience):
		}
	default: // there is nothing to watch, or the last request is still waiting
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.writes
}
