package node

// This file follows the training loops of a job whose steps are unknown. A loop whose variables have changed since the
// last look has made progress, even if it spends nearly all its time waiting for data.

import (
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/probes/stacks"
)

// sourceTimeout bounds the reading of the source files on the stacks of one look.
const sourceTimeout = time.Second

// loopVariables holds the Variables of the frames that run a training loop, by the id of their thread.
type loopVariables map[int][]uint64

// advancedSince reports whether a loop that an earlier look has found too has other variables now.
func (l loopVariables) advancedSince(earlier loopVariables) bool {
	for id, variables := range l {
		if before, wasSeen := earlier[id]; wasSeen && !slices.Equal(before, variables) {
			return true
		}
	}
	return false
}

// noteTrainingLoops finds the threads of a look that are in a training loop, and reports their progress.
func (s *surveyor) noteTrainingLoops(processes []stacks.Process) {
	// The reading may outlast its timeout, so it gets frames of its own.
	var threads []threadOfProcess
	for _, process := range processes {
		dir := procfs.Process(process.PID)
		for _, thread := range process.Threads {
			threads = append(threads, threadOfProcess{id: thread.ID, frames: slices.Clone(thread.Frames), process: dir})
		}
	}
	loops := guard.WithTimeout(sourceTimeout, nil, func() loopVariables { return s.sources.findTrainingLoops(threads) })
	if len(loops) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.found.Visibility.InTrainingLoop = true
	if loops.advancedSince(s.loops) {
		s.attempt.progress.loopAdvanced.Store(true)
	}
	s.loops = loops
}

// threadOfProcess is a thread with the process through which its source files are found.
type threadOfProcess struct {
	id      int
	frames  []stacks.Frame
	process procfs.Dir
}

// sourceFiles reads a job's source files, each only once. It is safe for concurrent use.
type sourceFiles struct {
	linesByPath sync.Map
}

// findTrainingLoops reads source files, and so can block.
func (s *sourceFiles) findTrainingLoops(threads []threadOfProcess) loopVariables {
	loops := loopVariables{}
	for _, thread := range threads {
		readSource := func(file string) []string { return s.readSource(thread.process, file) }
		for _, frame := range thread.frames {
			// A loop whose variables were not read could never show its progress, so it must not end the start-up.
			if frame.Variables != 0 && diagnose.IsInTrainingLoop(frame, readSource) {
				loops[thread.id] = append(loops[thread.id], frame.Variables)
			}
		}
	}
	return loops
}

// readSource returns the lines of a file as they were when it was first read, or nil. The user may edit it later.
func (s *sourceFiles) readSource(process procfs.Dir, file string) []string {
	if !strings.HasPrefix(file, "/") {
		file = process.WorkingDir() + "/" + file
	}
	if lines, wasRead := s.linesByPath.Load(file); wasRead {
		return lines.([]string)
	}
	text := proc.ReadScript(process.InRoot(file))
	if text == "" {
		return nil
	}
	lines := strings.Split(text, "\n")
	s.linesByPath.Store(file, lines)
	return lines
}

// clearVariables keeps the frames' Variables from the rules, since evidence files do not store them.
func clearVariables(processes []stacks.Process) {
	for _, process := range processes {
		for _, thread := range process.Threads {
			for i := range thread.Frames {
				thread.Frames[i].Variables = 0
			}
		}
	}
}
