package node

// This file adds to the survey what only the stacks of a look can show.

import (
	"context"
	"os"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/procfs"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

const (
	// sourceTimeout bounds the reading of the source files on the stacks of one look.
	sourceTimeout = time.Second
	maxSourceSize = 1 << 20
)

// noteLook surveys the job as it is at a look, and finds out from the look's stacks whether training has begun.
func (s *surveyor) noteLook(ctx context.Context, processes []stacks.Process) {
	if diagnose.UsesOutsideRayCluster(processes) {
		s.mu.Lock()
		s.found.UsesOutsideRay = true
		s.mu.Unlock()
	}
	if s.attempt.progress.stepsAreCounted() {
		if slices.ContainsFunc(processes, isContainerClient) { // A script may have gone on to a job in a container.
			s.survey(ctx)
		}
		return
	}
	s.survey(ctx)
	visibility := s.result(false).Visibility
	inLoop := visibility.InTrainingLoop
	if visibility.StepsUnknown && !inLoop {
		inLoop = guard.WithTimeout(sourceTimeout, false, func() bool {
			return slices.ContainsFunc(processes, isInTrainingLoop)
		})
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.found.Visibility.InTrainingLoop = inLoop
	hasLocalTask := slices.ContainsFunc(processes, runsSubmititTask)
	s.waitsForSubmitit = slices.ContainsFunc(processes, waitsForSubmitit) && !hasLocalTask
}

// isInTrainingLoop reads source files, and so can block.
func isInTrainingLoop(process stacks.Process) bool {
	dir := procfs.Process(process.PID)
	readSource := func(file string) []string {
		if !strings.HasPrefix(file, "/") {
			file = dir.WorkingDir() + "/" + file
		}
		info, err := os.Stat(dir.InRoot(file))
		if err != nil || !info.Mode().IsRegular() || info.Size() > maxSourceSize {
			return nil
		}
		text, _ := os.ReadFile(dir.InRoot(file))
		return strings.Split(string(text), "\n")
	}
	return slices.ContainsFunc(process.Threads, func(thread stacks.Thread) bool {
		return diagnose.IsInTrainingLoop(thread, readSource)
	})
}

func isContainerClient(process stacks.Process) bool { return launcher.IsContainerClient(process.Name) }

// waitsForSubmitit recognises a driver that lacks the hook, and so has not reported its jobs.
func waitsForSubmitit(process stacks.Process) bool {
	return slices.ContainsFunc(process.MainThread().Frames, func(frame stacks.Frame) bool {
		return launcher.WaitsForSubmittedJob(frame.Function, frame.File)
	})
}

// runsSubmititTask is true for a task of submitit's local executor, which is the driver's descendant.
func runsSubmititTask(process stacks.Process) bool {
	return slices.ContainsFunc(process.MainThread().Frames, func(frame stacks.Frame) bool {
		return launcher.IsSubmititTaskSource(frame.File)
	})
}
