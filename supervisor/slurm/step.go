package slurm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// stepExitTimeout is how long a step gets to end by itself once its input has been closed.
const stepExitTimeout = 3 * time.Second

// taskScript is the command of each task. $0 is the path of stepwatch, and $@ are its arguments.
//
// The script always exits with 0, also after a signal that is sent to all steps of the job, because Slurm keeps the
// highest exit code of any step as the job's derived exit code. Each marker follows an empty line, since a prolog may
// have left a line unfinished.
const taskScript = `trap : HUP INT TERM USR1 USR2; exec 2>&1; ` +
	`printf '\n` + nodeMarker + ` %s\n' "$SLURMD_NODENAME"; "$0" "$@"; printf '\n` + exitMarker + ` %s\n' $?; exit 0`

// srunCall describes a step that stepwatch adds to a job.
type srunCall struct {
	part Part
	// binary and args are the command of every task.
	binary  string
	args    []string
	timeout time.Duration
}

func (s srunCall) srunArgs(nodes []string) []string {
	count := strconv.Itoa(len(nodes))
	options := []string{
		"--job-name=stepwatch",
		"--nodelist=" + strings.Join(nodes, ","), "--nodes=" + count, "--ntasks=" + count, "--ntasks-per-node=1",
		// The step shares what the job's own steps hold, and keeps nothing from those that start later.
		"--overlap", "--mem=0", "--cpu-bind=none",
		// At the end of a step that has GPUs, Slurm may reset their clocks. The job's count of GPUs, which a step
		// inherits, may also be impossible on fewer nodes.
		"--gres=none",
		// These override site defaults that would load an MPI plugin, or end all tasks when one task or node fails.
		"--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--no-kill",
		// Our working directory need not exist on the nodes.
		"--chdir=/", "--export=ALL", "--label",
	}
	command := []string{"/bin/sh", "-c", taskScript, s.binary}
	return slices.Concat([]string{"srun"}, s.part.srunOptions(), options, command, s.args)
}

// run runs the step on some nodes, and returns a result for each of them.
//
// A task exits when its input is closed, so the step also ends if this process is killed. Only an srun that still runs
// stepExitTimeout later is told to cancel the step.
func (s srunCall) run(ctx context.Context, nodes []string) []taskResult {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	output := newStepOutput(nodes, cancel)
	err := s.runSrun(ctx, nodes, output)
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = noAnswer(s.timeout)
	}
	return output.results(s.binary, err)
}

func noAnswer(timeout time.Duration) error { return fmt.Errorf("no answer within %s", timeout) }

// runSrun runs srun, and closes srun's input when ctx ends.
func (s srunCall) runSrun(ctx context.Context, nodes []string, output *stepOutput) error {
	stdin, input, err := os.Pipe()
	if err != nil {
		return err
	}
	defer stdin.Close()
	defer input.Close()

	srunCtx, endSrun := context.WithCancel(context.WithoutCancel(ctx))
	defer endSrun()
	context.AfterFunc(ctx, func() {
		_ = input.Close()
		time.AfterFunc(stepExitTimeout, endSrun)
	})
	var stderr strings.Builder
	srun := slurmProgram(s.srunArgs(nodes)...)
	srun.Stdin = stdin
	srun.Stdout = output
	srun.Stderr = &stderr
	if err := srun.Run(srunCtx); err != nil {
		return failure("srun", err, stderr.String())
	}
	return nil
}
