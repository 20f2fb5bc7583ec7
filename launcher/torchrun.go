package launcher

import (
	"time"

	"stepwatch/internal/lazy"
)

var torchrun = launcher{
	hasName: IsTorchrun,
	// On TERM torchrun only signals the ranks a second time, prints a traceback that is not the fault, and takes a
	// second to unload PyTorch.
	skipTERM:         true,
	ranksIgnoreMPI:   true,
	sourceFolder:     "torch/distributed/elastic/agent/",
	parseExit:        parseTorchrunExit,
	reportsOwnSignal: lazy.Compile(`SignalException: Process \d+ got signal`).Matches,
}

const (
	// TorchrunShutdownTimeout is how long torchrun waits between TERM and KILL by default.
	TorchrunShutdownTimeout = 30 * time.Second
	// TorchrunShutdownVariable changes that time, in seconds. Older versions ignore it.
	TorchrunShutdownVariable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
)

// RankReplacementTime is how long torchrun may take to replace its ranks. It first waits 30 s for the old ranks to end.
const RankReplacementTime = 45 * time.Second

// IsTorchrun reports whether a process of this name is torchrun, which renames itself in recent versions.
func IsTorchrun(processName string) bool {
	return processName == "pt_elastic" || processName == "torchrun"
}

var torchrunExitLine = lazy.Compile(`exitcode *: (-?\d+)\)? (?:local_rank: (\d+) )?\(pid: (\d+)\)`)

func parseTorchrunExit(line string) (ReportedExit, bool) {
	match := torchrunExitLine().FindStringSubmatch(line)
	if match == nil {
		return ReportedExit{}, false
	}
	code := numberOrNone(match[1]) // Python gives a death by signal N as the code -N.
	exit := ReportedExit{Rank: numberOrNone(match[2]), PID: numberOrNone(match[3]), Code: code, Signal: max(-code, 0)}
	return exit, true
}
