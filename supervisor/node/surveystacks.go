package node

// This file adds to the survey what only the stacks of a look can show.

import (
	"context"
	"slices"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// noteLook surveys the job as it is at a look, and finds out from the look's stacks whether training has begun.
func (s *surveyor) noteLook(ctx context.Context, processes []stacks.Process) {
	defer clearVariables(processes)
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
	if s.result(false).Visibility.StepsUnknown {
		s.noteTrainingLoops(processes)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	hasLocalTask := slices.ContainsFunc(processes, runsSubmititTask)
	s.waitsForSubmitit = slices.ContainsFunc(processes, waitsForSubmitit) && !hasLocalTask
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
