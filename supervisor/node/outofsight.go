package node

// This file finds the programs of a job that start ranks where stepwatch cannot see them.

import (
	"slices"

	"stepwatch/launcher"
)

// noteRanksOutOfSight takes in the processes of one survey, of which the command's own is the first.
func (s *Survey) noteRanksOutOfSight(processes []*surveyedProcess) {
	// A client of the socket is surveyed even if it is no descendant, as is a task that the job's srun has started
	// here.
	isChildOfKeeper := func(p *surveyedProcess) bool { return p.Process.Parent == processes[0].Process.Parent }
	var trainers, descendantTrainers []*surveyedProcess
	for _, p := range processes {
		isDescendant := isChildOfKeeper(p) || p.hasAncestor(isChildOfKeeper)
		if p.Framework() != "" || p.isClient() {
			trainers = append(trainers, p)
			if isDescendant {
				descendantTrainers = append(descendantTrainers, p)
			}
		}
		rank := launcher.RankInfoOf(p.Environ)
		isTaskOfOwnSrun := !isDescendant && launcher.SlurmStepSpansNodes(p.Environ)
		if rank.Local > 0 && rank.World > rank.Local || isTaskOfOwnSrun {
			s.RanksElsewhere = true
		}
	}

	s.Visibility.ExternalLauncher = ""
	s.RemoteLauncher = ""
	for _, p := range processes {
		if runsJobInContainer(p, descendantTrainers) {
			s.Visibility.ExternalLauncher = p.Process.Name
		}
		// A job that trains here may use ssh for something else.
		if launcher.StartsRemoteRanks(p.Process.Name) && (len(trainers) == 0 || s.RanksElsewhere) {
			s.RemoteLauncher = p.Process.Name
		}
	}
}

// runsJobInContainer reports whether a process is a client such as docker, and its container holds the training. A job
// that trains here may use a container for something else. But a driver that has only imported a framework, and has
// then started the container, does not train here.
func runsJobInContainer(p *surveyedProcess, trainers []*surveyedProcess) bool {
	if !launcher.IsContainerClient(p.Process.Name) || launcher.ContainerClientOf(p.Args) == "" {
		return false
	}
	return !slices.ContainsFunc(trainers, func(trainer *surveyedProcess) bool {
		hasStartedContainer := p.hasAncestor(func(ancestor *surveyedProcess) bool { return ancestor == trainer })
		return !hasStartedContainer || trainer.isClient() && trainer.client.Stepped
	})
}
