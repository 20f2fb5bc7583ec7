package proc

import (
	"slices"
	"sync"
	"syscall"
	"time"
)

// maxUnmatchedAge is how much older than our own signal an entry of a signalLog may be, and still match that signal.
const maxUnmatchedAge = 2 * keeperSignalTimeout

// signalLog holds the times at which the keeper or a witness has received each signal. A matching entry shows that a
// signal which we have received was not aimed at us alone. The zero value is an empty log.
type signalLog struct {
	mu sync.Mutex
	// unmatched holds the entries that consume has not used yet, oldest first.
	unmatched map[syscall.Signal][]time.Time
	// latest holds the newest entry of each signal, whether or not consume has used that entry.
	latest map[syscall.Signal]time.Time
}

func (l *signalLog) add(sig syscall.Signal) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.latest == nil {
		l.unmatched = map[syscall.Signal][]time.Time{}
		l.latest = map[syscall.Signal]time.Time{}
	}
	now := time.Now()
	l.latest[sig] = now
	l.unmatched[sig] = append(l.candidates(sig, now), now)
}

// consume reports whether the other process has also received the signal that reached us at receivedAt. Each call uses
// up one entry.
//
// The kernel merges equal pending signals, so the other process may have received fewer signals than we have. A used
// entry therefore still matches any signal that reached us up to broadcastWindow after that entry.
func (l *signalLog) consume(sig syscall.Signal, receivedAt time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if candidates := l.candidates(sig, receivedAt); len(candidates) > 0 {
		l.unmatched[sig] = candidates[1:]
		return true
	}
	return l.latest[sig].After(receivedAt.Add(-broadcastWindow))
}

// candidates returns the unmatched entries that can belong to a signal which reached us at receivedAt. The caller holds
// the lock.
func (l *signalLog) candidates(sig syscall.Signal, receivedAt time.Time) []time.Time {
	return slices.DeleteFunc(slices.Clone(l.unmatched[sig]), func(entry time.Time) bool {
		return receivedAt.Sub(entry) > maxUnmatchedAge
	})
}
