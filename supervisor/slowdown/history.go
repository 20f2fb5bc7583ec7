package slowdown

import (
	"slices"
	"time"
)

const (
	// A job is slow below slowShare of its usual rate. It has recovered at recoveredShare, which is higher, so that a
	// rate near the limit does not make many slowdowns of one.
	slowShare      = 0.5
	recoveredShare = 0.6

	// Windows are judged one by one, and in groups of largeGroup. The groups show a job that alternates between its
	// usual rate and long waits.
	largeGroup = 4
	// A slowdown takes slowGroups slow groups in a row, and its end takes recoveredGroups.
	slowGroups      = 5
	recoveredGroups = 3
	// A rate counts as held if heldGroups large groups in a row have reached it. A pause that has always come in every
	// group is therefore included in the usual rate.
	heldGroups  = 3
	heldWindows = heldGroups * largeGroup

	// maxHeldRates bounds a history to about a week.
	maxHeldRates = 1000
	// maxWarmUpWindows bounds the slow start that is excused after a restart.
	maxWarmUpWindows = 30
)

// groupSizes lists the numbers of windows that are judged together.
var groupSizes = [...]int{1, largeGroup}

// history is what a run has shown of the rate of one kind of step.
type history struct {
	// open is the window that is being filled.
	open window
	// recent has the last windows since the launch, and sinceLaunch counts all windows since then.
	recent      []window
	sinceLaunch int
	// first has the first windows of the run, which show how long the job takes to warm up.
	first []window

	// held has the best rate that was held in each period of heldWindows windows. learned counts those windows.
	held    []window
	learned int
	// usual is the upper quartile of held, so a fast phase is forgotten once it is a small part of the run. It is
	// empty until a rate has been held.
	usual window
}

// add takes an interval, and reports whether that interval has completed a window.
func (h *history) add(i interval, windowLength time.Duration) bool {
	h.open = sum(h.open, windowOf(i))
	if h.open.duration < windowLength || h.open.intervals < minWindowIntervals {
		return false
	}
	h.recent = keepLast(append(h.recent, h.open), slowGroups*largeGroup)
	h.sinceLaunch++
	if len(h.first) < maxWarmUpWindows {
		h.first = append(h.first, h.open)
	}
	h.open = window{}
	return true
}

// noteLaunch forgets the windows of the earlier ranks, and keeps the usual rate.
func (h *history) noteLaunch() {
	h.open = window{}
	h.recent = nil
	h.sinceLaunch = 0
}

// learn brings the usual rate up to date with the latest window.
func (h *history) learn() {
	groups := lastGroups(h.recent, heldGroups, largeGroup)
	if groups == nil {
		return
	}
	held := slices.MinFunc(groups, byRate)
	last := len(h.held) - 1
	if h.learned%heldWindows == 0 {
		h.held = keepLast(append(h.held, held), maxHeldRates)
	} else if held.rate() > h.held[last].rate() {
		h.held[last] = held
	}
	h.learned++
	sorted := slices.SortedFunc(slices.Values(h.held), byRate)
	h.usual = sorted[len(sorted)*3/4]
}

func (h *history) hasUsualRate() bool { return len(h.held) > 0 }

func (h *history) isSlow(w window) bool { return h.hasUsualRate() && w.isBelow(slowShare, h.usual) }

// slowStretch returns the last windows if they make suspicionGroups slow groups, with the size of those groups.
// Otherwise it returns no windows.
func (h *history) slowStretch() (windows []window, groupSize int) {
	warm := keepLast(h.recent, max(h.sinceLaunch-h.warmUpWindows(), 0))
	for _, size := range groupSizes {
		groups := lastGroups(warm, suspicionGroups, size)
		if groups != nil && !slices.ContainsFunc(groups, func(group window) bool { return !h.isSlow(group) }) {
			windows = keepLast(warm, suspicionGroups*size)
			// A large group may begin with windows from before the slowdown.
			return windows[max(slices.IndexFunc(windows, h.isSlow), 0):], size
		}
	}
	return nil, 0
}

// warmUpWindows counts the slow windows with which the run has begun. A restart may take as long to fill its caches.
func (h *history) warmUpWindows() int {
	count := 0
	for count < len(h.first) && h.isSlow(h.first[count]) {
		count++
	}
	return count
}

// recovery returns the time since which the job is no longer slow. Groups smaller than minGroupSize are not judged.
func (h *history) recovery(minGroupSize int) (since time.Time, hasRecovered bool) {
	isStillSlow := func(group window) bool { return group.isBelow(recoveredShare, h.usual) }
	for _, size := range groupSizes {
		groups := lastGroups(h.recent, recoveredGroups, size)
		if size >= minGroupSize && groups != nil && !slices.ContainsFunc(groups, isStillSlow) {
			return groups[0].began, true
		}
	}
	return time.Time{}, false
}
