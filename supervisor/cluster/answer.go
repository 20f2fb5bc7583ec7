package cluster

import (
	"errors"
	"sync"

	"stepwatch/internal/guard"
)

var errInternal = errors.New("stepwatch has failed to answer")

// guarded does the work of a call. If that work panics, the user is warned and the call returns
// errInternal. net/rpc would let the panic end the agent, and so the job on this node.
func guarded(task string, work func() error) error {
	err := errInternal
	guard.Run(task, func() { err = work() })
	return err
}

// lastAnswer keeps the answer to the latest call of one kind. The leader repeats a call when the connection
// has broken before the answer came, and the work of that call must not be done a second time.
type lastAnswer[Reply any] struct {
	mu    sync.Mutex
	id    uint64
	reply Reply
}

// answer returns the result of work, or the kept result if the request has come before.
func (last *lastAnswer[Reply]) answer(request Request, work func() Reply) Reply {
	last.mu.Lock()
	defer last.mu.Unlock()
	if request.ID != last.id {
		last.reply = work()
		last.id = request.ID
	}
	return last.reply
}
