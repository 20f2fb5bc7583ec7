package output

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"
)

// Files watches the files of --progress-file.
type Files struct{ changed atomic.Bool }

type fileState struct {
	size     int64
	modified int64
}

// WatchFiles checks the files that match the patterns once per period, until ctx ends. That happens
// on a goroutine, since a file system can hang.
func WatchFiles(ctx context.Context, patterns []string, period time.Duration) *Files {
	f := &Files{}
	if len(patterns) == 0 {
		return f
	}
	go func() {
		for before := statFiles(patterns); ctx.Err() == nil; {
			start := time.Now()
			now := statFiles(patterns)
			if len(now) > 0 && !maps.Equal(now, before) {
				f.changed.Store(true)
			}
			before = now
			select { // go easy on a slow file server
			case <-time.After(max(period, 10*time.Since(start))):
			case <-ctx.Done():
			}
		}
	}()
	return f
}

func statFiles(patterns []string) map[string]fileState {
	states := map[string]fileState{}
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern)
		for _, path := range append(paths, pattern) { // a plain name may have brackets in it
			if info, err := os.Stat(path); err == nil {
				states[path] = fileState{info.Size(), info.ModTime().UnixNano()}
			}
		}
	}
	return states
}

// Changed reports whether a file has appeared or changed since the last call.
func (f *Files) Changed() bool { return f.changed.Swap(false) }
