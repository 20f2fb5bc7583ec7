// Package launcher holds all that is particular to srun, mpirun, torchrun and other programs that start ranks: their
// command lines, process names, variables and messages.
//
// Each launcher has a file of its own and one entry in the table launchers. The rest of stepwatch asks this package
// questions, and never tests for a launcher by name. Environments come in as arguments. Only a Command may read a
// file, so pure code can use everything else.
//
// Begin reading at the type launcher, which lists what can differ between launchers. command.go has what stepwatch does
// with the user's command line, and rank.go and task.go read the variables that launchers set.
package launcher

import (
	"slices"
	"strconv"
	"strings"
)

// launcher describes one program that starts ranks. Only hasName is required.
type launcher struct {
	// hasName reports whether a process of this name is the launcher.
	hasName func(processName string) bool
	// neverARank means that the process is not taken for a rank even when it has no ranks below it.
	neverARank bool
	// startsRemoteRanks means that the ranks are not the launcher's descendants.
	startsRemoteRanks bool
	// exitsWithRanks means that the launcher has nothing left to do once its ranks have exited.
	exitsWithRanks bool
	// skipTERM means that stepwatch ends the launcher with KILL straight away.
	skipTERM bool
	// ranksIgnoreMPI means that the ranks connect to each other without MPI, even if they have loaded its library.
	ranksIgnoreMPI bool
	// sourceFolder is a part of the path of the launcher's Python files. Such a launcher may go by the name of Python.
	sourceFolder string
	// parseCommand returns nil if the command line is not this launcher's.
	parseCommand func(args []string, host Host) Command
	// parseExit reads a line in which the launcher tells how a rank has exited.
	parseExit func(line string) (ReportedExit, bool)
	// reportsOwnSignal recognises a line in which the launcher says that it was told to end.
	reportsOwnSignal func(line string) bool
}

var launchers = []launcher{srun, torchrun, mpirun, spawn, deepSpeed, ray, remoteShells}

// remoteShells start ranks on other nodes, and stepwatch knows nothing more about them.
var remoteShells = launcher{
	hasName:           oneOf("ssh", "pdsh", "jsrun", "aprun"),
	neverARank:        true,
	startsRemoteRanks: true,
}

func oneOf(names ...string) func(string) bool {
	return func(name string) bool { return slices.Contains(names, name) }
}

// byProcessName returns the zero launcher for a process that is no launcher.
func byProcessName(name string) launcher {
	for _, candidate := range launchers {
		if candidate.hasName(name) {
			return candidate
		}
	}
	return launcher{}
}

// IsNeverARank reports whether a process of this name only ever starts ranks.
func IsNeverARank(processName string) bool { return byProcessName(processName).neverARank }

// IsLauncherSource reports whether a Python file is a part of a launcher.
func IsLauncherSource(file string) bool {
	return slices.ContainsFunc(launchers, func(candidate launcher) bool {
		return candidate.sourceFolder != "" && strings.Contains(file, candidate.sourceFolder)
	})
}

// StartsRemoteRanks reports whether a process of this name starts ranks that are not its descendants, as srun does.
func StartsRemoteRanks(processName string) bool { return byProcessName(processName).startsRemoteRanks }

// ExitsWithRanks reports whether a process of this name has nothing left to do once its ranks have exited.
// That is so for mpirun.
func ExitsWithRanks(processName string) bool { return byProcessName(processName).exitsWithRanks }

// SkipsTERM reports whether a process of this name is best ended with KILL straight away.
func SkipsTERM(processName string) bool { return byProcessName(processName).skipTERM }

// RanksIgnoreMPI reports whether the ranks below a process of this name leave an MPI connection unused, even if they
// have loaded the MPI library.
func RanksIgnoreMPI(processName string) bool { return byProcessName(processName).ranksIgnoreMPI }

// ReportedExit is what a launcher has printed about the exit of a rank.
type ReportedExit struct {
	// Rank is NoRank if the line names none. torchrun gives the local rank, which is right on one node only.
	Rank int
	// PID is 0 from Open MPI 4.
	PID int
	// Code is the exit code. It counts only if Signal is 0 and UnnamedSignal is false.
	Code   int
	Signal int
	// UnnamedSignal means that the rank died of a signal, and that the line does not say which.
	UnnamedSignal bool
}

// ParseExit reads a line of output in which a launcher tells how a rank has exited.
func ParseExit(line string) (exit ReportedExit, found bool) {
	for _, candidate := range launchers {
		if candidate.parseExit == nil {
			continue
		}
		if exit, found := candidate.parseExit(line); found {
			return exit, true
		}
	}
	return ReportedExit{}, false
}

// ReportsOwnSignal reports whether a launcher says, in this line of output, that it was told to end.
func ReportsOwnSignal(line string) bool {
	return slices.ContainsFunc(launchers, func(candidate launcher) bool {
		return candidate.reportsOwnSignal != nil && candidate.reportsOwnSignal(line)
	})
}

// numberOrNone reads a number that a pattern has matched. It returns -1, which is NoRank, for a group that is empty.
func numberOrNone(text string) int {
	number, err := strconv.Atoi(text)
	if err != nil {
		return -1
	}
	return number
}
