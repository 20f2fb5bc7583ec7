package proc

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// This file finds and executes the user's command as a shell would, and reports a failure with the shell's exit codes.

// StartError says why a command could not be executed.
type StartError struct {
	Command string
	Errno   syscall.Errno
}

func (e *StartError) Error() string {
	reason := e.Errno.Error()
	switch {
	case e.Errno == unix.ENOENT && !strings.Contains(e.Command, "/"):
		reason = "command not found"
	case e.Errno == unix.EAGAIN:
		reason = "too many processes; raise ulimit -u, or the container's limit on processes"
	}
	return fmt.Sprintf("cannot run %q: %s", e.Command, reason)
}

// ExitCode is 127 for a missing command and 126 for one that cannot be executed, as in the shell.
func (e *StartError) ExitCode() int {
	if e.Errno == unix.ENOENT {
		return ExitNotFound
	}
	return exitCannotExecute
}

const (
	exitCannotExecute = 126
	// ExitNotFound is the exit code of a shell that cannot find a command.
	ExitNotFound = 127
)

// errnoOf returns the error number within err, or fallback if err holds none.
func errnoOf(err error, fallback syscall.Errno) syscall.Errno {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return fallback
}

// startLikeShell starts argv by the shell's rules: PATH is searched, relative entries included, and a file in no
// executable format is run as a shell script.
func startLikeShell(argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	path := lookPath(argv[0])
	if path == "" {
		return 0, unix.ENOENT
	}
	pid, err = syscall.ForkExec(path, argv, attr)
	if errors.Is(err, unix.ENOEXEC) {
		return syscall.ForkExec("/bin/sh", append([]string{"sh", path}, argv[1:]...), attr)
	}
	return pid, err
}

// Exec replaces this program with a command. It returns only on failure, with a *StartError.
func Exec(argv []string) error {
	path := lookPath(argv[0])
	if path == "" {
		return &StartError{Command: argv[0], Errno: unix.ENOENT}
	}
	err := syscall.Exec(path, argv, os.Environ())
	return &StartError{Command: argv[0], Errno: errnoOf(err, unix.ENOENT)}
}

// IsOnPath reports whether a command of this name is installed. It can block.
func IsOnPath(name string) bool { return lookPath(name) != "" }

// lookPath returns the file for a command's name, or "". It prefers an executable file. Failing that, it returns a file
// that is not executable, so that the user's error is "permission denied".
func lookPath(name string) string {
	if strings.Contains(name, "/") {
		return name
	}
	searchPath, isSet := os.LookupEnv("PATH")
	if !isSet {
		searchPath = "/bin:/usr/bin"
	}
	notExecutable := ""
	for dir := range strings.SplitSeq(searchPath, ":") {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err != nil || info.IsDir() {
			continue
		}
		if unix.Access(path, unix.X_OK) == nil {
			return path
		}
		if notExecutable == "" {
			notExecutable = path
		}
	}
	return notExecutable
}
