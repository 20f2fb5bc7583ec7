// Package launcher holds all that is particular to srun, mpirun, torchrun and other programs that start ranks: their
// command lines, process names, variables and messages.
//
// Each launcher has one entry in the table launchers, and most have a file of their own. The rest of stepwatch asks
// this package questions, and never tests for a launcher by name. Environments come in as arguments. Only a Command may
// read a file, so pure code can use everything else.
//
// Begin reading at the type launcher, which lists what can differ between launchers. command.go has what stepwatch does
// with the user's command line. rank.go and task.go read the variables that launchers set, and reports.go reads the
// lines that they print.
package launcher

import (
	"slices"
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
	// sourceFolder is a part of the path of the launcher's Python files. The process of such a launcher may be named
	// python.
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

func hasAnyPrefix(text string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}
