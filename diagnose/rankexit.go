package diagnose

import (
	"strings"
	"syscall"
	"time"

	"stepwatch/joblog"
	"stepwatch/launcher"
)

// RankExit is the end of a rank's process.
type RankExit struct {
	Rank int `json:"rank"`
	PID  int `json:"pid,omitempty"`
	// InnerPID is the pid by which a launcher in the rank's container knows the rank. It is 0 if that is PID.
	InnerPID int `json:"inner_pid,omitempty"`
	// Error is the rank's uncaught exception.
	Error string `json:"uncaught_exception,omitempty"`
	// ErrorLocation is where Error was raised, or is empty.
	ErrorLocation string `json:"exception_location,omitempty"`
	// Sudden means that the rank did not get to run its exit handlers.
	Sudden bool `json:"sudden,omitempty"`
	// Status describes the exit status, as in "exit code 3" or "SIGSEGV". It is empty if the status is unknown.
	Status string `json:"status,omitempty"`
	// Time is when the rank ended, or when a look first missed it.
	Time time.Time `json:"time,omitzero"`
	// Host is set only in a job of many nodes.
	Host string `json:"host,omitempty"`
	// IsRayWorker means that the rank was a worker of Ray's. Ray kills the workers that it no longer needs.
	IsRayWorker bool `json:"is_ray_worker,omitempty"`

	// rankIsLocal means that Rank comes from a line of output, and counts only the ranks of one node.
	rankIsLocal bool
	// rayWorker is set only for the failure of a worker that is no rank.
	rayWorker launcher.RayWorker
}

// exitsReportedByLauncher reads the lines in which a launcher tells how ranks have exited.
func exitsReportedByLauncher(lines []ErrorLine) []RankExit {
	var exits []RankExit
	indexOfPID := map[int]int{}
	for _, line := range lines {
		report, found := launcher.ParseExit(line.Text)
		if !found {
			continue
		}
		// Only torchrun's table has the global rank. The same exit may have been reported before, with the local rank.
		if report.Rank == launcher.NoRank && report.PID != 0 && line.Kind == joblog.Exit {
			report.Rank = line.Rank
			if i, seen := indexOfPID[report.PID]; seen && line.Rank != launcher.NoRank {
				exits[i].Rank = line.Rank
				continue
			}
		}
		indexOfPID[report.PID] = len(exits)
		status := DescribeExit(report.Code, syscall.Signal(report.Signal))
		if report.UnnamedSignal {
			status = "a signal"
		}
		exits = append(exits, RankExit{Rank: report.Rank, PID: report.PID, Status: status})
	}
	return exits
}

// describeOrigin continues a summary with the location at which the rank's exception was raised.
func (e RankExit) describeOrigin() string {
	if e.ErrorLocation == "" {
		return ""
	}
	return "; the exception was raised in " + e.ErrorLocation
}

// isReportedBy reports whether a launcher's report is about this exit. A report without a pid goes by the rank.
func (e RankExit) isReportedBy(report RankExit) bool {
	if report.PID == 0 {
		return report.Rank == e.Rank
	}
	return report.PID == e.PID || report.PID == e.InnerPID
}

func (e RankExit) isFailureOfKnownRank() bool {
	if e.IsRayWorker && e.Error == "" {
		return false
	}
	return e.Rank >= 0 && e.Status != statusSuccess && (e.Error != "" || e.Sudden || e.Status != "")
}

// diedWithoutWarning reports whether the rank has died of a signal other than SIGABRT and SIGTERM. Those two signals
// follow from an earlier error, in this rank or in another.
func (e RankExit) diedWithoutWarning() bool {
	return isSignal(e.Status) && e.Status != statusAborted && e.Status != statusTerminated
}

// mayHaveBeenKilled reports whether the rank, a worker of its data loader or an actor may have been ended by SIGKILL.
func (e RankExit) mayHaveBeenKilled() bool {
	if e.Error != "" {
		return strings.Contains(e.Error, "killed by signal: Killed") || launcher.ReportsActorDeath(e.Error)
	}
	return e.Status == statusKilled || e.Status == ""
}

func (e RankExit) withError(line ErrorLine) RankExit {
	e.Error = line.Text
	e.ErrorLocation = line.Location
	e.rankIsLocal = line.RankIsLocal && e.Status == "" && e.PID == 0
	return e
}
