package slurm

import (
	"context"
	"encoding/gob"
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

// Serve is the main function of a task that Ask has started. It reads the request, calls handle, and prints the reply.
// Serve does not wait for handle once the asker has given up, or once the step's time is over. The context of handle
// has that deadline.
func Serve[Request, Reply any](ctx context.Context, handle func(context.Context, Request) (Reply, error)) error {
	proc.SetProcessName(taskName)
	_ = procfs.Self.VolunteerForOOMKill() // The task's memory counts against the job's limit.

	var timeout time.Duration
	var request Request
	decoder := gob.NewDecoder(os.Stdin)
	if err := errors.Join(decoder.Decode(&timeout), decoder.Decode(&request)); err != nil {
		return fmt.Errorf("cannot read the request from srun's input: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
	}()

	replies := make(chan envelope[Reply], 1)
	go func() {
		reply, err := handle(ctx, request)
		if err != nil {
			replies <- envelope[Reply]{Error: err.Error()}
		} else {
			replies <- envelope[Reply]{Reply: reply}
		}
	}()
	select {
	case reply := <-replies:
		return writeReply(os.Stdout, reply)
	case <-ctx.Done():
		return writeReply(os.Stdout, envelope[Reply]{Error: noAnswer(timeout).Error()})
	}
}
