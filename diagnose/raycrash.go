package diagnose

// This file traces the error of a Ray driver to the worker that has failed.

import (
	"slices"

	"stepwatch/launcher"
)

// failureOfRayWorker finds the worker whose failure has reached the driver and has ended it. The result has the rank
// launcher.NoRank if that worker is no rank.
func (r *Rules) failureOfRayWorker(exits []RankExit, lines []ErrorLine) (RankExit, bool) {
	var failures []RankExit
	for _, line := range lines {
		if line.isFatal() && line.RayWorker.Name != "" {
			failures = append(failures, rayFailureOf(line, exits))
		}
	}
	if len(failures) == 0 {
		return RankExit{}, false
	}
	if i := slices.IndexFunc(failures, func(failure RankExit) bool { return !r.isSecondary(failure.Error) }); i >= 0 {
		return failures[i], true
	}
	// The driver has heard only from ranks that have lost a connection, so the first rank to end may be the cause.
	if len(exits) == 0 || !exits[0].IsRayWorker || r.errorRuleFor(failures[0].Error).timeout {
		return RankExit{}, false
	}
	return exits[0], every(failures, func(victim RankExit) bool { return victim.Rank != exits[0].Rank })
}

// rayFailureOf turns an error that Ray has carried to the driver into the failure of its worker.
func rayFailureOf(line ErrorLine, exits []RankExit) RankExit {
	failure := RankExit{Rank: line.Rank}.withError(line)
	for _, exit := range exits {
		if exit.IsRayWorker && RealPID(exit.PID) == line.RayWorker.PID {
			failure.Rank = exit.Rank
			failure.Host = exit.Host
		}
	}
	hasDied := launcher.ReportsActorDeath(line.Text)
	if hasDied {
		failure.ErrorLocation = "" // That location is the driver's, and not the worker's.
	}
	switch {
	case failure.Rank == launcher.NoRank:
		failure.rayWorker = line.RayWorker
	case hasDied:
		failure.Error = ""
		failure.Sudden = true
	}
	return failure
}
