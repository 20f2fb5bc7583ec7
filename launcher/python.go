package launcher

import (
	"golang.org/x/sys/unix"

	"stepwatch/internal/lazy"
)

// This file has the launchers whose process is just "python", and that stepwatch knows only by their reports.

func hasNoOwnName(string) bool { return false }

// spawn is torch.multiprocessing.spawn, which runs inside the user's script.
var spawn = launcher{hasName: hasNoOwnName, parseExit: parseSpawnExit}

var spawnExitLine = lazy.Compile(`process (\d+) terminated with (?:signal (SIG\w+)|exit code (\d+))`)

func parseSpawnExit(line string) (ReportedExit, bool) {
	match := spawnExitLine().FindStringSubmatch(line)
	if match == nil {
		return ReportedExit{}, false
	}
	signal := unix.SignalNum(match[2])
	return ReportedExit{Rank: numberOrNone(match[1]), Signal: int(signal), Code: numberOrNone(match[3])}, true
}

var deepSpeed = launcher{hasName: hasNoOwnName, parseExit: parseDeepSpeedExit}

var deepSpeedExitLine = lazy.Compile(`exits with return code = (-?\d+)`)

// parseDeepSpeedExit gives no rank. The line has the command of the last rank, whichever rank has exited.
func parseDeepSpeedExit(line string) (ReportedExit, bool) {
	match := deepSpeedExitLine().FindStringSubmatch(line)
	if match == nil {
		return ReportedExit{}, false
	}
	code := numberOrNone(match[1])
	return ReportedExit{Rank: NoRank, Code: code, Signal: max(-code, 0)}, true
}
