package node

// This file finds out from outside what a job is running, for as long as nothing counts its steps from inside. So a job
// that has lost the hook is known to be a training whose steps are unknown, and the user can be told why.

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/supervisor/heartbeat"
)

const (
	// The pause between two surveys is the attempt's age divided by surveysPerAge, within these bounds. Importing a
	// framework takes longer than the shortest pause.
	surveysPerAge  = 20
	minSurveyPause = 200 * time.Millisecond
	maxSurveyPause = 5 * time.Second
	// minPauseRatio is the least ratio of the pause to the time that the last survey has taken.
	minPauseRatio = 20
	// maxSurveyedProcesses bounds the processes that one survey reads. Parents come first.
	maxSurveyedProcesses = 128
)

// Survey is what a node has found out about the programs of an attempt.
type Survey struct {
	Visibility diagnose.Visibility
	// HookWarning tells the user of the first process that was found to lack the hook. It is empty if there is none.
	HookWarning string
	// HasPyTorch and HasJAX mean that a process has loaded that framework, with or without the hook.
	HasPyTorch, HasJAX bool
	// RemoteLauncher names a program, such as srun, that has started ranks which may be on other nodes.
	RemoteLauncher string
	// RanksElsewhere means that the ranks' own variables tell of ranks on other nodes.
	RanksElsewhere bool
	// UsesOutsideRay means that a look has found the driver of a Ray cluster which the job has not started.
	UsesOutsideRay bool
}

// surveyor keeps the Survey of an attempt up to date. It is safe for concurrent use.
type surveyor struct {
	// ctx ends when the attempt is closed.
	ctx     context.Context
	attempt *Attempt
	// containerClient is the command's own program if that is a client such as docker, and is otherwise empty.
	containerClient string
	sources         sourceFiles

	mu    sync.Mutex // guards the fields below, and is never held during a read
	found Survey
	// lacksHook means that a process has loaded a framework without the hook.
	lacksHook bool
	// commandHasFramework means that the command's own process has loaded a framework, and so is no mere wrapper.
	commandHasFramework bool
	// trainers has the processes that have been seen with a framework. newestTrainerAt is when the last was first seen.
	trainers        map[processID]bool
	newestTrainerAt time.Time
	// liveTrainers counts the trainers whose exit is being awaited. lastTrainerExitAt is when the latest has exited.
	liveTrainers      int
	lastTrainerExitAt time.Time
	// waitsForSubmitit means that the last look has found a driver of submitit waiting for its jobs.
	waitsForSubmitit bool
	// loops is from the last look that has found a training loop.
	loops loopVariables
	// folders has the folders in which the trainers may be writing checkpoints.
	folders map[string]bool
}

func newSurveyor(ctx context.Context, a *Attempt, command []string) *surveyor {
	return &surveyor{
		ctx:             ctx,
		attempt:         a,
		containerClient: launcher.ContainerClientOf(command),
		trainers:        map[processID]bool{},
		folders:         map[string]bool{},
	}
}

// keepSurveying surveys the job until a step has been counted, and after that only while the job waits for a container.
func (s *surveyor) keepSurveying() {
	began := time.Now()
	pause := minSurveyPause
	hasSurveyedAfterStep := false
	for guard.Sleep(s.ctx, pause) {
		surveyBegan := time.Now()
		if !hasSurveyedAfterStep || s.result(true).Visibility.ExternalLauncher != "" {
			hasSurveyedAfterStep = s.attempt.progress.stepsAreCounted()
			s.survey(s.ctx)
		}
		pause = max(min(time.Since(began)/surveysPerAge, maxSurveyPause), minSurveyPause)
		pause = max(pause, minPauseRatio*time.Since(surveyBegan))
	}
}

// surveyedProcess is a process as one survey has found it.
type surveyedProcess struct {
	inspect.Program
	// client is set if the process is a client of the heartbeat socket.
	client *heartbeat.Client
	// parent is nil for a process whose parent is no part of the survey.
	parent *surveyedProcess
}

func (p *surveyedProcess) hasAncestor(matches func(*surveyedProcess) bool) bool {
	return p.parent != nil && (matches(p.parent) || p.parent.hasAncestor(matches))
}

func (p *surveyedProcess) isClient() bool { return p.client != nil }

// survey reads the job's processes once.
func (s *surveyor) survey(ctx context.Context) {
	job := s.attempt.processes
	all := slices.DeleteFunc(job.list(), isAgent)
	programs := job.inspector.Programs(ctx, all[:min(len(all), maxSurveyedProcesses)])
	// The clients are listed after the programs, since the hook connects before it lets a framework load.
	clients := job.beats.clients()
	select {
	case <-job.tree.Exited(): // The programs may have been read as they ended, so the last survey stands.
		return
	default:
	}
	var processes []*surveyedProcess
	byPID := map[int]*surveyedProcess{}
	for _, program := range programs {
		process := &surveyedProcess{Program: program, parent: byPID[program.Process.Parent]}
		byPID[program.Process.PID] = process
		processes = append(processes, process)
	}
	for _, client := range clients {
		if process := byPID[client.PID]; process != nil {
			process.client = &client
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, process := range processes {
		if process.Framework() != "" {
			s.noteTrainer(process)
		}
	}
	s.found.noteRanksOutOfSight(processes)
}

// noteTrainer takes in a process that has loaded a framework. The caller must hold s.mu.
func (s *surveyor) noteTrainer(trainer *surveyedProcess) {
	id := processID{trainer.Process.PID, trainer.Process.Start}
	lacksHook := !trainer.HasClientPage && !trainer.IsWarm && !trainer.isClient() && !isHelperOfClient(trainer)
	if !s.trainers[id] {
		s.trainers[id] = true
		s.newestTrainerAt = time.Now()
		if lacksHook && s.liveTrainers < maxSurveyedProcesses {
			s.liveTrainers++
			guard.Go("waiting for a trainer's exit", func() { s.awaitTrainerExit(id.pid) })
		}
	}
	s.found.HasPyTorch = s.found.HasPyTorch || trainer.HasPyTorch
	s.found.HasJAX = s.found.HasJAX || trainer.HasJAX
	s.commandHasFramework = s.commandHasFramework || id.pid == s.attempt.PID()
	for _, folder := range checkpointFoldersOf(trainer.Program) {
		if len(s.folders) < maxCheckpointFolders {
			s.folders[folder] = true
		}
	}
	if !lacksHook || s.lacksHook {
		return
	}
	s.lacksHook = true
	if s.attempt.config.Inject && s.attempt.beats != nil && s.attempt.folder.hasPython() {
		s.found.HookWarning = s.attempt.missingHookWarning(trainer.Program)
	}
}

func (s *surveyor) awaitTrainerExit(pid int) {
	proc.AwaitExitOf(s.ctx, pid)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.liveTrainers--
	s.lastTrainerExitAt = time.Now()
}

// mayBeErrorOfTrainer reports whether an error that was printed at some time can have ended the newest trainer. The
// error of the command's own process is left out, since the exit code tells how that process has ended.
func (s *surveyor) mayBeErrorOfTrainer(printedAt time.Time) bool {
	const readDelay = 50 * time.Millisecond // The output may be read a little after the exit.
	s.mu.Lock()
	defer s.mu.Unlock()
	followsLastExit := s.lacksHook && s.liveTrainers == 0 && printedAt.After(s.lastTrainerExitAt.Add(readDelay))
	return !s.commandHasFramework && printedAt.After(s.newestTrainerAt) && !followsLastExit
}

// hasTrainerWithoutHook reports whether a process has loaded a framework without the hook.
func (s *surveyor) hasTrainerWithoutHook() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lacksHook
}

// result returns what the surveys have found. stepsAreCounted means that the hook or the job itself has counted a step.
func (s *surveyor) result(stepsAreCounted bool) Survey {
	watchesOptimizers := s.attempt.beats.watchesOptimizers()
	history := s.attempt.beats.history()
	s.mu.Lock()
	defer s.mu.Unlock()
	survey := s.found
	visibility := &survey.Visibility
	visibility.HasFramework = len(s.trainers) > 0 || watchesOptimizers
	visibility.StepsUnknown = !stepsAreCounted && (s.lacksHook || history.StepsUncounted)
	switch {
	case s.containerClient != "":
		visibility.ExternalLauncher = s.containerClient
	case !stepsAreCounted && (history.SubmittedJobs || s.waitsForSubmitit):
		visibility.ExternalLauncher = launcher.Submitit
	}
	return survey
}

// foldersToSearch lists the folders in which to look for checkpoints. It is empty if the hook sees the job's saves, or
// if the user has named the checkpoints.
func (s *surveyor) foldersToSearch() []string {
	history := s.attempt.beats.history()
	s.mu.Lock()
	defer s.mu.Unlock()
	savesAreUnseen := s.lacksHook || history.StepsUncounted || history.OriginUnknown
	if !savesAreUnseen || len(s.attempt.config.Checkpoints) > 0 {
		return nil
	}
	return slices.Sorted(maps.Keys(s.folders))
}

// checkpointFolders lists the folders in which the trainers may be writing checkpoints.
func (s *surveyor) checkpointFolders() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.folders))
}
