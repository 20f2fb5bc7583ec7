package membership

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

// restartTimeout is how long a peer waits for a silent leader that is likely to restart the job.
const restartTimeout = 3 * SilenceTimeout

// LeaderWatch decides when an agent has lost its leader. The zero value is an agent that has yet to meet its leader.
// A LeaderWatch is not safe for concurrent use.
type LeaderWatch struct {
	silence stopwatch
	// wasAdmitted means that the leader has admitted the agent at some time.
	wasAdmitted bool
	// connected means that the agent has a connection that it has not been told to close.
	connected bool
	// exited means that there is evidence of the leader's exit.
	exited bool
	// problem is the latest reason for which the agent cannot reach its leader.
	problem error
}

// AgentJob is the state of an agent's own command.
type AgentJob struct {
	// Finished means that the node has no process left.
	Finished bool
	// AwaitsRestart means that the agent is a peer whose command has failed, and that the leader knows of the failure.
	AwaitsRestart bool
}

// LeaderState is the result of LeaderWatch.Check.
type LeaderState struct {
	// Lost says why the agent has no leader. It is nil for as long as the agent should wait for its leader.
	Lost error
	// Redial means that the agent must close its connection, because the connection alone may be dead.
	Redial bool
}

// Connected notes that the leader has admitted the agent.
func (w *LeaderWatch) Connected(now time.Time) {
	w.wasAdmitted = true
	w.connected = true
	w.exited = false
	w.silence.restart(now)
}

// Called notes a call from the leader.
func (w *LeaderWatch) Called(now time.Time) {
	w.silence.restart(now)
}

// DialFailed notes why the agent could not join. leaderExited must rest on evidence: a refused connection is not
// enough, since a firewall or a proxy may have refused it.
func (w *LeaderWatch) DialFailed(problem error, leaderExited bool) {
	w.problem = problem
	w.exited = leaderExited
}

// LeaderExited reports whether the leader is known to have exited.
func (w *LeaderWatch) LeaderExited() bool {
	return w.exited
}

// Check says whether the agent has lost its leader, or must dial again. Call it at least every machine.MaxGap.
func (w *LeaderWatch) Check(now time.Time, job AgentJob) LeaderState {
	var state LeaderState
	silence := w.silence.read(now)
	if silence > SilenceTimeout && w.connected {
		state.Redial = true
		w.connected = false
		w.problem = fmt.Errorf("the leader has sent nothing for %v", SilenceTimeout)
	}
	if silence > w.timeout(job) {
		problem := cmp.Or(w.problem, errors.New("the leader does not answer"))
		state.Lost = fmt.Errorf("this node has no leader: %w", problem)
	}
	return state
}

func (w *LeaderWatch) timeout(job AgentJob) time.Duration {
	switch {
	case w.exited:
		return rejoinTimeout
	case job.Finished && !w.wasAdmitted:
		return lateJoinTimeout
	case job.AwaitsRestart: // A peer that exits cannot take part in the restart.
		return restartTimeout
	default:
		return SilenceTimeout
	}
}
