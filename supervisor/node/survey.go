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
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/supervisor/heartbeat"
)

const (
	// The pause between two surveys is a twentieth of the attempt's age, within these bounds. Importing a framework
	// takes longer than the shortest pause.
	minSurveyPause = 200 * time.Millisecond
	maxSurveyPause = 5 * time.Second
	// surveySlowdown is the least ratio of the pause to the time that the last survey has taken.
	surveySlowdown = 20
	// maxSurveyedProcesses bounds the processes that one survey reads. Parents come first.
	maxSurveyedProcesses = 128
)

// Survey is what a node has found out about the programs of an attempt.
type Survey struct {
	Visibility diagnose.Visibility
	// HookWarning tells the user of the first process that was found to lack the hook. It is empty if there is none.
	HookWarning string
	// HasJAX means that a process has loaded JAX.
	HasJAX bool
	// RemoteLauncher names a program, such as srun, that has started ranks which may be on other nodes.
	RemoteLauncher string
	// RanksElsewhere means that the ranks' own variables tell of ranks on other nodes.
	RanksElsewhere bool
}

// surveyor keeps the Survey of an attempt up to date. It is safe for concurrent use.
type surveyor struct {
	attempt *Attempt
	// detachedCommand is the container client that the command itself is, or empty.
	detachedCommand string

	mu    sync.Mutex // guards the fields below, and is never held during a read
	found Survey
	// lacksHook means that a process has loaded a framework without the hook.
	lacksHook bool
	// hasPyTorch means that a process has loaded PyTorch, with or without the hook.
	hasPyTorch bool
	// commandHasFramework means that the command's own process has loaded a framework, and so is no mere wrapper.
	commandHasFramework bool
	// trainers has the processes that have been seen with a framework. newestTrainerAt is when the last was first seen.
	trainers        map[processID]bool
	newestTrainerAt time.Time
	// waitsForSubmitit means that the last look has found a driver of submitit waiting for its jobs.
	waitsForSubmitit bool
	// usesOutsideRay means that a look has found a driver of a Ray cluster which the job has not started.
	usesOutsideRay bool
	// folders has the folders in which the trainers may be writing checkpoints.
	folders map[string]bool
}

func newSurveyor(a *Attempt, command []string) *surveyor {
	return &surveyor{
		attempt:         a,
		detachedCommand: launcher.ContainerClientOf(command),
		trainers:        map[processID]bool{},
		folders:         map[string]bool{},
	}
}

// keepSurveying surveys the job until a client counts its steps, or ctx ends.
func (s *surveyor) keepSurveying(ctx context.Context) {
	began := time.Now()
	pause := minSurveyPause
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		isLast := s.attempt.progress.stepsAreCounted()
		surveyBegan := time.Now()
		s.survey(ctx)
		if isLast {
			return
		}
		pause = max(min(time.Since(began)/surveySlowdown, maxSurveyPause), minSurveyPause)
		pause = max(pause, surveySlowdown*time.Since(surveyBegan))
	}
}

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
	isClient := func(program inspect.Program) bool {
		return slices.ContainsFunc(clients, func(c heartbeat.Client) bool { return c.PID == program.Process.PID })
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, program := range programs {
		if program.Framework() != "" {
			s.noteTrainer(program, isClient(program))
		}
	}
	s.noteRanksOutOfSight(programs, isClient)
}

// noteRanksOutOfSight looks for programs that start ranks where stepwatch cannot see them. The caller must hold s.mu.
func (s *surveyor) noteRanksOutOfSight(programs []inspect.Program, isClient func(inspect.Program) bool) {
	var containerClient, remoteLauncher string
	var hasTrainer, hasDescendantTrainer bool
	// A client of the socket is listed even if it is no descendant, as is a task that the job's srun has started here.
	isDescendant := map[int]bool{}
	for _, program := range programs {
		process := program.Process
		isDescendant[process.PID] = isDescendant[process.Parent] || process.Parent == programs[0].Process.Parent
		if program.Framework() != "" || isClient(program) {
			hasTrainer = true
			hasDescendantTrainer = hasDescendantTrainer || isDescendant[process.PID]
		}
		if launcher.IsContainerClient(process.Name) && launcher.ContainerClientOf(program.Args) != "" {
			containerClient = process.Name
		}
		if launcher.StartsRemoteRanks(process.Name) {
			remoteLauncher = process.Name
		}
		rank := launcher.RankInfoOf(program.Environ)
		isTaskOfOwnSrun := !isDescendant[process.PID] && launcher.SlurmStepSpansNodes(program.Environ)
		if rank.Local > 0 && rank.World > rank.Local || isTaskOfOwnSrun {
			s.found.RanksElsewhere = true
		}
	}
	// A job that trains here may use docker or ssh for something else.
	if hasDescendantTrainer {
		containerClient = ""
	}
	if hasTrainer && !s.found.RanksElsewhere {
		remoteLauncher = ""
	}
	s.found.Visibility.DetachedBy = containerClient
	s.found.RemoteLauncher = remoteLauncher
}

// noteTrainer takes in a process that has loaded a framework. The caller must hold s.mu.
func (s *surveyor) noteTrainer(program inspect.Program, isClient bool) {
	id := processID{program.Process.PID, program.Process.Start}
	if !s.trainers[id] {
		s.trainers[id] = true
		s.newestTrainerAt = time.Now()
	}
	s.hasPyTorch = s.hasPyTorch || program.HasPyTorch
	s.found.HasJAX = s.found.HasJAX || program.HasJAX
	s.commandHasFramework = s.commandHasFramework || id.pid == s.attempt.PID()
	for _, folder := range checkpointFoldersOf(program) {
		if len(s.folders) < maxCheckpointFolders {
			s.folders[folder] = true
		}
	}
	if program.HasClientPage || isClient || s.lacksHook {
		return
	}
	s.lacksHook = true
	if s.attempt.config.Inject && s.attempt.beats != nil && s.attempt.folder.hasPython {
		s.found.HookWarning = s.attempt.missingHookWarning(program)
	}
}

// result returns what the surveys have found. stepsAreCounted means that the hook or the job itself has counted a step.
func (s *surveyor) result(stepsAreCounted bool) Survey {
	watchesOptimizers := s.attempt.beats.watchesOptimizers()
	s.mu.Lock()
	defer s.mu.Unlock()
	survey := s.found
	visibility := &survey.Visibility
	visibility.IsTraining = len(s.trainers) > 0 || watchesOptimizers
	// A training in JAX may use PyTorch only for its data loader, whose optimizers the hook then watches in vain.
	jaxIsUnwatched := survey.HasJAX && (!watchesOptimizers || s.hasPyTorch)
	visibility.StepsUnknown = !stepsAreCounted && (s.lacksHook || jaxIsUnwatched)
	if s.usesOutsideRay {
		survey.RemoteLauncher = launcher.Ray
	}
	switch {
	case s.detachedCommand != "":
		visibility.DetachedBy = s.detachedCommand
	case s.waitsForSubmitit && !stepsAreCounted:
		visibility.DetachedBy = launcher.Submitit
	}
	return survey
}

// foldersToSearch lists the folders in which to look for checkpoints. It is empty if the hook sees the job's saves.
func (s *surveyor) foldersToSearch() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.lacksHook && !s.found.HasJAX {
		return nil
	}
	return slices.Sorted(maps.Keys(s.folders))
}
