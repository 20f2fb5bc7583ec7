package slurm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

// taskName is the name that ps shows for a task of Ask's.
const taskName = "sw-task"

// Task is what a task of Ask's is told. It travels as JSON in an argument, because srun passes no input on until all
// nodes have connected.
type Task[Request any] struct {
	// JobID is the RawID of the task's Part. In a heterogeneous job, $SLURM_JOB_ID may name another component.
	JobID   string
	Timeout time.Duration
	Request Request
}

// Serve is the main function of a task that Ask has started. argument is the value of the Question's flag. Serve calls
// handle and prints the reply, but it does not wait for handle once the asker has given up or the task's time is over.
func Serve[Request, Reply any](
	ctx context.Context, argument string, handle func(context.Context, Task[Request]) (Reply, error),
) error {
	proc.SetProcessName(taskName)
	_ = procfs.Self.VolunteerForOOMKill() // The task's memory counts against the job's limit.

	var task Task[Request]
	if err := json.Unmarshal([]byte(argument), &task); err != nil {
		return fmt.Errorf("cannot read the request: %w", err)
	}
	ctx, cancelTimeout := context.WithTimeoutCause(ctx, task.Timeout, noAnswer(task.Timeout))
	defer cancelTimeout()
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel(errors.New("srun has closed the task's input too early"))
	}()

	replies := make(chan envelope[Reply], 1)
	go func() {
		reply, err := handle(ctx, task)
		if err != nil {
			replies <- envelope[Reply]{Error: err.Error()}
		} else {
			replies <- envelope[Reply]{Reply: reply}
		}
	}()
	var reply envelope[Reply]
	select {
	case reply = <-replies:
	case <-ctx.Done():
	}
	if ctx.Err() != nil { // A handler that was cut short has only a part of the facts.
		reply = envelope[Reply]{Error: context.Cause(ctx).Error()}
	}
	return writeReply(os.Stdout, reply)
}
