package proc

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestKillGivesUpAfterItsTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// No process can have this pid, so no signal is sent.
		unkillable := []Process{{PID: 1 << 30}}
		start := time.Now()
		var graceTook time.Duration
		survivors := killPlan{
			list:       func() []Process { return unkillable },
			grace:      10 * time.Second,
			afterGrace: func() { graceTook = time.Since(start) },
			timeout:    time.Minute,
		}.run()
		expect(t, "survivors", survivors, unkillable)
		expect(t, "grace", graceTook, 10*time.Second)
		expect(t, "total time", time.Since(start).Truncate(time.Second), 70*time.Second)
	})
}
