package slurm

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

// Step is the part of one of a job's steps that runs on this node.
type Step struct {
	// Name is the step's number, or a word such as "batch".
	Name string
	// Roots are the step's processes whose parents are not in the step. The tasks come first.
	Roots []proc.Process
	// Tasks has the number of each task that is still running, by pid. The numbers count over the whole step.
	Tasks map[int]int
}

// Steps lists the job's steps on this node, without those that Ask has added. It must be called from a task that Ask
// has started.
//
// Slurm is asked, because the variables of a process are no proof: a shell keeps SLURM_JOB_ID wherever it goes, and a
// stuck process may not show its variables at all.
func Steps(ctx context.Context, jobID string) ([]Step, error) {
	output, err := runCommand(ctx, "scontrol", "listpids", jobID)
	listed := parseListedProcesses(output)
	// scontrol also fails if a step has ended meanwhile, and its list of the other steps is then still right.
	if !slices.ContainsFunc(listed, func(p listedProcess) bool { return p.pid == os.Getpid() }) {
		if err == nil {
			err = fmt.Errorf("scontrol listpids does not show pid %d, which is in the job", os.Getpid())
		}
		return nil, fmt.Errorf("cannot list the job's processes (%w); use dump --pid on the node", err)
	}

	var names []string
	byStep := map[string][]listedProcess{}
	for _, p := range listed {
		if byStep[p.step] == nil {
			names = append(names, p.step)
		}
		byStep[p.step] = append(byStep[p.step], p)
	}
	var steps []Step
	for _, name := range names {
		if step, belongsToJob := readStep(name, byStep[name]); belongsToJob {
			steps = append(steps, step)
		}
	}
	return steps, nil
}

// readStep finds the roots among a step's processes. belongsToJob is false for a step of Ask's, and for a step that has
// only Slurm's own processes.
func readStep(name string, listed []listedProcess) (step Step, belongsToJob bool) {
	step = Step{Name: name, Tasks: map[int]int{}}
	isInStep := map[int]bool{}
	for _, entry := range listed {
		p, err := proc.Find(entry.pid)
		owner, _ := procfs.Process(entry.pid).Owner()
		if entry.task != notATask {
			step.Tasks[entry.pid] = entry.task
		}
		switch {
		case err != nil || owner != os.Getuid() || p.Name == "slurmstepd":
		case p.Name == taskName:
			return Step{}, false
		default:
			isInStep[p.PID] = true
			step.Roots = append(step.Roots, p)
		}
	}
	step.Roots = slices.DeleteFunc(step.Roots, func(p proc.Process) bool { return isInStep[p.Parent] })
	return step, len(step.Roots) > 0
}

// notATask is the task of a process that Slurm has not started itself.
const notATask = -1

// listedProcess is one line of "scontrol listpids".
type listedProcess struct {
	pid  int
	step string
	task int
}

// parseListedProcesses reads lines with the columns PID, JOBID, STEPID, LOCALID and GLOBALID.
func parseListedProcesses(output string) []listedProcess {
	const pidColumn, stepColumn, taskColumn, columns = 0, 2, 4, 5
	var listed []listedProcess
	for line := range strings.Lines(output) {
		fields := strings.Fields(line)
		if len(fields) < columns {
			continue
		}
		pid, err := strconv.Atoi(fields[pidColumn])
		if err != nil {
			continue
		}
		step, _, _ := strings.Cut(fields[stepColumn], "+") // The components of a heterogeneous step are one step.
		task, err := strconv.Atoi(fields[taskColumn])
		if err != nil {
			task = notATask
		}
		listed = append(listed, listedProcess{pid: pid, step: step, task: task})
	}
	return listed
}
