package node

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
	"stepwatch/supervisor/heartbeat"
)

const (
	savePeriod = 100 * time.Millisecond
	// saveStall is how long a checkpoint may stand still before its writer counts as stuck, and saveGap how
	// long it may take to rename one file and open the next.
	saveStall = 10 * time.Second
	saveGap   = 500 * time.Millisecond
)

var (
	checkpointName = lazy.Compile(`(?i)\.(?:pt|pth|ckpt|chkpt|safetensors|distcp|msgpack|keras|npz)\b|checkpoint|ckpt|tempstate`)
	logName        = lazy.Compile(`(?i)\.(?:log|out|err|txt|csv|jsonl|lock)$|tfevents`)
)

// saves waits for checkpoints, in the course of one kill.
type saves struct {
	*Attempt
	patterns []string // of --checkpoint, as /proc would show their files
	open     map[string]int64
	began    time.Time
	moved    time.Time // when open last changed
}

func (a *Attempt) newSaves() *saves {
	patterns := guard.WithTimeout(filePatience, nil, func() []string { return resolve(a.config.Checkpoints) })
	return &saves{Attempt: a, patterns: patterns, began: time.Now()}
}

// await returns once no checkpoint is growing, or --save-timeout has passed.
func (s *saves) await() {
	for ; s.config.SaveTimeout == 0 || time.Since(s.began) < s.config.SaveTimeout; time.Sleep(savePeriod) {
		if open := s.openCheckpoints(); !maps.Equal(open, s.open) {
			if s.moved.IsZero() {
				s.config.Warn(fmt.Errorf("waiting for the job to finish writing %s", slices.Min(slices.Collect(maps.Keys(open)))))
			}
			s.open, s.moved = open, time.Now()
		}
		if rest := time.Since(s.moved); rest > saveStall || len(s.open) == 0 && rest > saveGap {
			return
		}
	}
}

// openCheckpoints returns the offsets of the checkpoints that are open for writing. They are known by
// --checkpoint, by their names, or by the hook's word that torch.save is under way.
func (s *saves) openCheckpoints() map[string]int64 {
	clients, open := s.clients(), map[string]int64{}
	all := s.tree.Processes()
	for i, files := range s.inspector.Written(context.Background(), all) {
		saving := slices.ContainsFunc(clients, func(c heartbeat.Client) bool { return c.PID == all[i].PID && c.Saving })
		for _, file := range files {
			name := filepath.Base(file.Path)
			if s.isCheckpoint(file) || !logName.Matches(name) && (saving || checkpointName.Matches(name)) {
				open[file.Path] += file.Offset
			}
		}
	}
	return open
}

// isCheckpoint also takes a file inside a folder that matches, and a temporary name that begins as a match.
func (s *saves) isCheckpoint(file proc.File) bool {
	return slices.ContainsFunc(s.patterns, func(pattern string) bool {
		for path := file.Path; path != "/"; path = filepath.Dir(path) {
			if matched, _ := filepath.Match(pattern+"*", path); matched {
				return !logName.Matches(file.Path)
			}
		}
		return false
	})
}

func resolve(patterns []string) (resolved []string) {
	for _, pattern := range patterns {
		pattern, _ = filepath.Abs(pattern)
		for dir := filepath.Dir(pattern); dir != "/"; dir = filepath.Dir(dir) {
			if target, err := filepath.EvalSymlinks(dir); err == nil {
				pattern = target + pattern[len(dir):]
				break
			}
		}
		resolved = append(resolved, pattern)
	}
	return resolved
}
