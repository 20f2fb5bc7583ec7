package node

// This file finds out from outside what a job is running, for as long as nothing counts its steps from inside. So a job
// that has lost the hook is known to be a training whose steps are unknown, and the user can be told why.

import (
	"context"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/procfs"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/probes/stacks"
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
	// sourceTimeout bounds the reading of the source files on the stacks of one look.
	sourceTimeout = time.Second
	maxSourceSize = 1 << 20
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
	// lacksHook means that a process has loaded a framework without the hook, and hasPyTorch that any has loaded PyTorch.
	lacksHook, hasPyTorch bool
	// commandHasFramework means that the command's own process has loaded a framework, and so is no mere wrapper.
	commandHasFramework bool
	// trainers has the processes that have been seen with a framework. newestTrainerAt is when the last was first seen.
	trainers        map[processID]bool
	newestTrainerAt time.Time
	// hasTrainerInTree means that the last survey has found a framework or a client among stepwatch's descendants.
	hasTrainerInTree bool
	// waitsForSubmitit means that the last look has found a driver of submitit waiting for its jobs.
	waitsForSubmitit bool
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
	case <-job.tree.Exited(): // What the job was when it ended is what counts.
		return
	default:
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.hasTrainerInTree = false
	var containerClient, remoteLauncher string
	var hasTrainer bool
	isInTree := map[int]bool{}
	for i, program := range programs {
		process := program.Process
		isInTree[process.PID] = i == 0 || isInTree[process.Parent] || process.Parent == programs[0].Process.Parent
		isClient := slices.ContainsFunc(clients, func(c heartbeat.Client) bool { return c.PID == process.PID })
		if program.Framework() != "" {
			s.noteTrainer(program, isClient)
		}
		if program.Framework() != "" || isClient {
			hasTrainer = true
			s.hasTrainerInTree = s.hasTrainerInTree || isInTree[process.PID]
		}
		if launcher.IsContainerClient(process.Name) && launcher.ContainerClientOf(program.Args) != "" {
			containerClient = process.Name
		}
		if launcher.StartsRemoteRanks(process.Name) {
			remoteLauncher = process.Name
		}
		rank := launcher.RankInfoOf(program.Environ)
		isTaskOfOwnSrun := !isInTree[process.PID] && launcher.SlurmStepSpansNodes(program.Environ)
		if rank.Local > 0 && rank.World > rank.Local || isTaskOfOwnSrun {
			s.found.RanksElsewhere = true
		}
	}
	// A job that trains here may use docker or ssh for something else.
	if s.hasTrainerInTree {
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

// noteLook surveys the job as it is at a look, and finds out from the look's stacks whether training has begun.
func (s *surveyor) noteLook(ctx context.Context, processes []stacks.Process) {
	if s.attempt.progress.stepsAreCounted() {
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
	s.waitsForSubmitit = slices.ContainsFunc(processes, waitsForSubmitit) && !slices.ContainsFunc(processes, runsSubmititTask)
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
