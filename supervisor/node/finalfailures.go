package node

// This file gathers the failures that a command may have hidden behind its exit code 0.

import (
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/joblog"
	"stepwatch/supervisor/heartbeat"
)

// pollDelay is the longest delay between a step and the poll that notices that step.
const pollDelay = 500 * time.Millisecond

// finalFailures returns the failures after which the job has done no more training, or nil if there are none.
func (a *Attempt) finalFailures() *diagnose.FinalFailures {
	final := &diagnose.FinalFailures{}
	for _, client := range unrecoveredClients(a.beats.clients()) {
		if client.PID != a.PID() { // The command's own exit code tells how that process has ended.
			final.RankExits = append(final.RankExits, diagnose.RankExit{
				Rank:          a.processes.census.rankOrFallback(client),
				PID:           client.PID,
				Error:         client.Error,
				ErrorLocation: client.ErrorLocation,
				Time:          client.EndedAt,
			})
		}
	}

	final.LacksHook = a.surveyor.hasTrainerWithoutHook()
	hasFramework := a.surveyor.result(false).Visibility.HasFramework
	for _, line := range a.output.lines.Errors() {
		followsLastStep := line.Time.After(a.progress.lastAdvance().Add(-pollDelay))
		isFinal := followsLastStep && a.surveyor.mayBeErrorOfTrainer(line.Time)
		if isFinal && hasFramework && !strings.HasPrefix(line.Text, joblog.Interrupt) {
			final.Errors = append(final.Errors, diagnose.ErrorLineOf(line))
		}
	}
	if len(final.RankExits) == 0 && len(final.Errors) == 0 {
		return nil
	}
	return final
}

// unrecoveredClients lists the clients that have ended with an uncaught exception, and whose rank has not been taken
// over by a later client. The earliest comes first.
func unrecoveredClients(clients []heartbeat.Client) []heartbeat.Client {
	// A script's other programs, which may probe for a GPU or upload the results, are free to fail.
	jobHasStepped := slices.ContainsFunc(clients, func(client heartbeat.Client) bool { return client.Stepped })
	trainers := slices.DeleteFunc(slices.Clone(clients), func(client heartbeat.Client) bool {
		isOtherProgram := !client.Stepped && (jobHasStepped || slices.Contains(client.Args, "-c"))
		return !client.Closed || isOtherProgram || isLauncherOfClients(client, clients)
	})
	slices.SortStableFunc(trainers, func(a, b heartbeat.Client) int { return a.EndedAt.Compare(b.EndedAt) })
	var failed []heartbeat.Client
	for _, client := range trainers {
		failed = slices.DeleteFunc(failed, func(earlier heartbeat.Client) bool { return isRetryOf(earlier, client) })
		if client.Error != "" && !strings.HasPrefix(client.Error, joblog.Interrupt) {
			failed = append(failed, client)
		}
	}
	return failed
}

// isRetryOf reports whether a client has run a failed one's rank again, because torchrun or the script has started it.
func isRetryOf(failed, later heartbeat.Client) bool {
	mayBeSameRank := failed.Rank == later.Rank || !hasRank(failed) || !hasRank(later)
	// A retry may have further arguments, such as --resume. The next training of a sweep has other ones.
	lacksArgument := len(later.Args) > 0 && slices.ContainsFunc(failed.Args, func(arg string) bool {
		return !slices.Contains(later.Args, arg)
	})
	isOtherTraining := failed.Stepped && lacksArgument
	return mayBeSameRank && !isOtherTraining && failed.EndedAt.Before(later.ConnectedAt)
}
