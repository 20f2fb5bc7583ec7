package restart

import (
	"time"

	"github.com/cenkalti/backoff/v4"
)

// restartDelay returns the wait before the restart that was just counted. By default the first restart since the
// last new progress is immediate, and the later ones wait 2 s, 4 s and so on, up to five minutes. After an
// outage of a service the waits are 5 s, 20 s, 80 s and five minutes, since a rate limit lasts for minutes.
func (l *Ledger) restartDelay(serviceOutage bool) time.Duration {
	if l.Policy.Backoff != nil {
		return *l.Policy.Backoff
	}
	firstDelay := 2 * time.Second
	multiplier := 2.0
	delayedRestarts := l.Budget.Restarts + l.Budget.UnprovenRestarts - 1
	if serviceOutage {
		firstDelay = 5 * time.Second
		multiplier = 4
		delayedRestarts = max(delayedRestarts+1, 1)
	}
	delays := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(firstDelay),
		backoff.WithMultiplier(multiplier),
		backoff.WithMaxInterval(5*time.Minute),
		backoff.WithRandomizationFactor(0),
		backoff.WithMaxElapsedTime(0),
		backoff.WithClockProvider(stoppedClock{}),
	)
	const doublingsToMaxInterval = 10
	var delay time.Duration
	for range min(delayedRestarts, doublingsToMaxInterval) {
		delay = delays.NextBackOff()
	}
	return delay
}

// stoppedClock keeps the backoff library from reading the real clock.
type stoppedClock struct{}

func (stoppedClock) Now() time.Time { return time.Time{} }
