package launcher

import (
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// mpirun stands for the launchers of Open MPI and MPICH, and for their daemons.
var mpirun = launcher{
	hasName: func(name string) bool {
		return hasAnyPrefix(name, "mpirun", "mpiexec", "orterun", "prterun", "hydra_pmi")
	},
	neverARank:     true,
	exitsWithRanks: true,
	parseExit:      parseOpenMPIExit,
}

// MPILibrary is part of the path of the MPI library in a process's memory map.
const MPILibrary = "/libmpi"

// OffersMPIConnection reports whether a launcher has prepared a connection for a process's MPI library. MPI can use
// that connection only once.
func OffersMPIConnection(environ []string) bool {
	env := environment(environ)
	return env.has("PMI_RANK") || env.has("PMIX_RANK")
}

// CannotRestartMPI tells the user why a stepwatch below a launcher, "srun" or "mpirun", cannot restart an MPI program.
func CannotRestartMPI(launcherName string) string {
	return "MPI cannot start again inside its launcher; put stepwatch before that too: " +
		"stepwatch " + launcherName + " ... stepwatch COMMAND"
}

var openMPIExitLine = lazy.Compile(`process rank (\d+) with PID (\d+) on node \S+ exited on(?: signal (\d+))?`)

func parseOpenMPIExit(line string) (ReportedExit, bool) {
	match := openMPIExitLine().FindStringSubmatch(line)
	if match == nil {
		return ReportedExit{}, false
	}
	exit := ReportedExit{Rank: numberOrNone(match[1]), PID: numberOrNone(match[2]), UnnamedSignal: match[3] == ""}
	if !exit.UnnamedSignal {
		exit.Signal = numberOrNone(match[3])
	}
	return exit, true
}

// mpirunMaySpanNodes reports whether a command line runs mpirun with other hosts, which the user or a scheduler names.
func mpirunMaySpanNodes(args []string, host Host) bool {
	runsMpirun := slices.ContainsFunc(args, func(arg string) bool {
		return hasAnyPrefix(filepath.Base(arg), "mpirun", "mpiexec")
	})
	if !runsMpirun {
		return false
	}
	for i, arg := range args {
		name, value, attached := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if !attached && i+1 < len(args) {
			value = args[i+1]
		}
		if arg == name { // The word is no option.
			continue
		}
		switch name {
		case "hostfile", "machinefile", "f", "rankfile":
			return true
		case "H", "host", "hosts":
			if namesOtherHost(value, host.Name) {
				return true
			}
		}
	}
	env := environment(host.Environ)
	return env.has("PBS_NODEFILE") || env.has("LSB_DJOB_HOSTFILE") || env.has("PE_HOSTFILE")
}

// namesOtherHost reads a list such as "node1:4,node2:4".
func namesOtherHost(list, ownName string) bool {
	for entry := range strings.SplitSeq(list, ",") {
		name, _, _ := strings.Cut(entry, ":")
		if name != ownName && name != "localhost" && name != "127.0.0.1" {
			return true
		}
	}
	return false
}
