package guard

import (
	"context"
	"time"
)

// Sleep waits until the time has passed or ctx has ended, and reports whether the time has passed first.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
