package cluster

import (
	"testing"
	"time"

	"stepwatch/supervisor/node"
)

func TestOnlyAPromptSaveAnswersTheSignal(t *testing.T) {
	// answeredAt returns the first of 100 polls at which the job has answered, or 0.
	answeredAt := func(savesAt int, stepsAt func(poll int) int) int {
		var watch saveWatch
		for poll := 1; poll <= 100; poll++ {
			now := time.Unix(0, 0).Add(time.Duration(poll) * savePollPeriod)
			if watch.isAnswered(now, node.SaveProgress{Saves: min(poll/savesAt, 1)}, stepsAt(poll)) {
				return poll
			}
		}
		return 0
	}
	fast := func(poll int) int { return poll }
	slow := func(poll int) int { return poll / 20 }
	stuck := func(int) int { return 1 }
	for name, c := range map[string][2]int{
		"a save at once":                 {answeredAt(2, fast), 8},
		"a save after a slow step":       {answeredAt(21, slow), 40},
		"a regular save, much later":     {answeredAt(30, fast), 0},
		"a first file, and then no step": {answeredAt(2, stuck), 0},
	} {
		if c[0] != c[1] {
			t.Errorf("%s counts as the answer at poll %d, want %d", name, c[0], c[1])
		}
	}
}
