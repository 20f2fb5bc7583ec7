package membership

import (
	"errors"
	"testing"
	"time"
)

// watchUntilLost checks on every tick. waited is the time of the last check at which the leader was not lost.
func watchUntilLost(watch *LeaderWatch, job AgentJob) (waited time.Duration, redials int, lost error) {
	for ; ; waited += tickPeriod {
		state := watch.Check(startOfRun.Add(waited), job)
		if state.Redial {
			redials++
		}
		if state.Lost != nil {
			return waited - tickPeriod, redials, state.Lost
		}
	}
}

func TestHowLongAnAgentWaitsForItsLeader(t *testing.T) {
	const noCall = "the leader has sent nothing for 15s"
	refused := errors.New("connection refused")
	connect := func(w *LeaderWatch) { w.Connected(startOfRun) }
	failToDial := func(w *LeaderWatch) { w.DialFailed(refused, false) }
	seeExit := func(w *LeaderWatch) {
		w.Connected(startOfRun)
		w.DialFailed(refused, true)
	}
	cases := []struct {
		name        string
		before      func(*LeaderWatch)
		job         AgentJob
		wantWait    time.Duration
		wantRedials int
		wantProblem string
	}{
		{"no dial has ended", func(*LeaderWatch) {}, AgentJob{}, 15 * time.Second, 0, "the leader does not answer"},
		{"never met", failToDial, AgentJob{}, 15 * time.Second, 0, refused.Error()},
		{"never met, and finished", failToDial, AgentJob{Finished: true}, 10 * time.Second, 0, refused.Error()},
		{"silent", connect, AgentJob{Finished: true}, 15 * time.Second, 1, noCall},
		{"silent before a restart", connect, AgentJob{AwaitsRestart: true}, 45 * time.Second, 1, noCall},
		{"exited before a restart", seeExit, AgentJob{AwaitsRestart: true}, 3 * time.Second, 0, refused.Error()},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			var watch LeaderWatch
			c.before(&watch)
			waited, redials, lost := watchUntilLost(&watch, c.job)
			wantLost := "this node has no leader: " + c.wantProblem
			if waited != c.wantWait || redials != c.wantRedials || lost.Error() != wantLost {
				t.Errorf("after %v and %d redials: %v", waited, redials, lost)
			}
		})
	}
}

func TestLeaderThatCallsAgainIsBack(t *testing.T) {
	var watch LeaderWatch
	waited, _, _ := watchUntilLost(&watch, AgentJob{})
	now := startOfRun.Add(waited + time.Second)
	watch.Called(now)
	if lost := watch.Check(now, AgentJob{}).Lost; lost != nil {
		t.Error(lost)
	}
}

func TestSuspendedAgentKeepsItsLeader(t *testing.T) {
	var watch LeaderWatch
	watch.Connected(startOfRun)
	if state := watch.Check(startOfRun.Add(time.Hour), AgentJob{}); state != (LeaderState{}) {
		t.Errorf("the state is %+v", state)
	}
}
