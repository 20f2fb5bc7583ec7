package cordon

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// The pause between two tries of a call doubles from the first value up to the second.
const (
	firstRetryDelay = 200 * time.Millisecond
	maxRetryDelay   = 4 * time.Second
)

// retry repeats a call to a scheduler until the call succeeds, fails with an error that is not transient, or ctx
// ends. The call must be safe to repeat, because a call whose answer was lost may have taken effect.
//
// The pauses have a random part, so that the jobs which lost a scheduler together do not all come back at once.
func retry(ctx context.Context, isTransient func(error) bool, call func() error) error {
	delays := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(firstRetryDelay),
		backoff.WithMultiplier(2),
		backoff.WithMaxInterval(maxRetryDelay),
		backoff.WithMaxElapsedTime(0), // Only ctx ends the retries.
	)
	var lastTransient error
	err := backoff.Retry(func() error {
		err := call()
		if err == nil || ctx.Err() != nil || !isTransient(err) {
			return backoff.Permanent(err)
		}
		lastTransient = err
		return err
	}, backoff.WithContext(delays, ctx))

	if err != nil && ctx.Err() != nil && lastTransient != nil {
		return lastTransient // The scheduler's own error tells the user more than "context deadline exceeded".
	}
	return err
}
