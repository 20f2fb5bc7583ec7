package inspect

import (
	"context"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

// Program says what a process is running.
type Program struct {
	Process proc.Process
	Args    []string
	Environ []string
	// WorkingDir is the process's working directory, as the process sees it.
	WorkingDir string
	// HasPyTorch and HasJAX mean that the process has loaded the libraries of that framework's Python package.
	HasPyTorch, HasJAX bool
	// HasClientPage means that the process, or the parent from which it was forked, has connected to the supervisor.
	HasClientPage bool
	// IsWarm means that the process is a fork of the standby. Such a process has a framework's libraries before its
	// hook connects, so the lack of a connection does not mean that the hook is missing.
	IsWarm bool
	// FilesBeingWritten is read only for a process that has a framework.
	FilesBeingWritten []proc.File
}

// Framework names the framework that the process has loaded, or is empty.
func (p Program) Framework() string {
	switch {
	case p.HasPyTorch:
		return "PyTorch"
	case p.HasJAX:
		return "JAX"
	}
	return ""
}

// Programs says what each process is running, in their order. Of a process that cannot be read, only Process is set.
func (in *Inspector) Programs(ctx context.Context, processes []proc.Process) []Program {
	programs := make([]Program, len(processes))
	readEach(ctx, in, processes, readProgram, func(i int, program Program) { programs[i] = program })
	for i, process := range processes {
		programs[i].Process = process
	}
	return programs
}

func readProgram(pid int) Program {
	process := procfs.Process(pid)
	maps := string(process.Maps())
	if !strings.Contains(maps, "[stack]") { // The process has exited during the read, and the last lines are missing.
		return Program{}
	}
	program := Program{
		Args:          process.Args(),
		Environ:       process.Environ(),
		WorkingDir:    process.WorkingDir(),
		HasPyTorch:    strings.Contains(maps, "/libtorch_python.so"),
		HasJAX:        strings.Contains(maps, "/jaxlib/"),
		HasClientPage: strings.Contains(maps, "/memfd:stepwatch"),
		IsWarm:        strings.Contains(maps, "/memfd:"+proc.StandbyName),
	}
	if program.Framework() != "" {
		program.FilesBeingWritten = proc.FilesBeingWritten(pid)
	}
	return program
}
