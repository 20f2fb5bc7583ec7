// Package slurm reaches the nodes of a running Slurm job from outside that job, as from a login node.
//
// FindJob (job.go) looks the job up. Ask (ask.go) adds a step to the job, whose tasks are this same program, and gives
// each task a request. step.go has that step's srun, and output.go tells the tasks' replies from all else that srun
// prints. On a node, Serve (task.go) answers the request, and Steps (processes.go) lists the job's processes.
//
// Nothing here may change the job. The comments in step.go and task.go say how each part sees to that.
package slurm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/proc"
)

// commandTimeout bounds one question to Slurm. Slurm's commands give up on a silent controller sooner, by default.
const commandTimeout = 30 * time.Second

// optionPrefixes begin the variables that Slurm's commands and their plugins take for options.
var optionPrefixes = []string{"SLURM", "_SLURM", "SRUN_", "SQUEUE_", "SCONTROL_", "PYXIS_"}

// clusterVariables are those of Slurm's variables that say how to reach the cluster.
var clusterVariables = []string{"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_SACK_SOCKET"}

// withoutOptions removes the variables that would change what Slurm's commands do. The shell of an salloc has dozens
// of them, and they describe another job.
func withoutOptions(environ []string) []string {
	return slices.DeleteFunc(environ, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		hasPrefix := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
		return slices.ContainsFunc(optionPrefixes, hasPrefix) && !slices.Contains(clusterVariables, name)
	})
}

func slurmProgram(args ...string) proc.Program {
	return proc.Program{Args: args, Env: withoutOptions(proc.EnvironForChildren())}
}

// runCommand runs one of Slurm's commands, and returns the command's standard output.
func runCommand(ctx context.Context, args ...string) (string, error) {
	if err := checkInstalled(args[0]); err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	var stdout, stderr strings.Builder
	program := slurmProgram(args...)
	program.Stdout = &stdout
	program.Stderr = &stderr
	err := program.Run(ctx)
	switch {
	case err == nil:
		return stdout.String(), nil
	case ctx.Err() != nil:
		return "", fmt.Errorf("%s has not answered in time", args[0])
	}
	return stdout.String(), failure(args[0], err, stderr.String())
}

func checkInstalled(command string) error {
	if proc.IsOnPath(command) {
		return nil
	}
	return fmt.Errorf("%s is not on the PATH; use a login node of the cluster, or load its Slurm module", command)
}

// failure explains the failure of a command in the command's own words: its first error, or else its last line.
func failure(command string, err error, stderr string) error {
	lines := strings.Split(strings.TrimSpace(stderr), "\n")
	line := lines[len(lines)-1]
	isError := func(line string) bool { return strings.Contains(line, "error: ") }
	if first := slices.IndexFunc(lines, isError); first >= 0 {
		line = lines[first]
	}
	if line == "" {
		return fmt.Errorf("%s has ended with %w", command, err)
	}
	return errors.New(command + ": " + strings.TrimPrefix(line, command+": "))
}
