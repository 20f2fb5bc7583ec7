package supervisor

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stepwatch/diagnose"
	"stepwatch/record"
)

const (
	// statusPeriod lies between two writes of the status. Each rank adds statusPeriodPerRank.
	statusPeriod        = 2 * time.Second
	statusPeriodPerRank = time.Millisecond
	// The step is logged when the time since the last such entry is more than the run's age divided by
	// stepLogDivisor. So the log grows only with the logarithm of the run's length.
	stepLogDivisor = 100
)

// statusOutputs is the state of the status file, the metrics file and the metrics server.
type statusOutputs struct {
	// nextAt is when the status is next published.
	nextAt time.Time
	// incidentCounts counts the run's incidents by cause.
	incidentCounts map[string]int
	// recordedNodes has the nodes that the run's log has listed.
	recordedNodes map[string]bool
	// latest is the status from which the metrics are made, on other goroutines.
	latest atomic.Pointer[record.Status]
	// metricsFileLock is held while the metrics file is written. It also guards metricsFileFailed.
	metricsFileLock   sync.Mutex
	metricsFileFailed bool
}

// publishStatusIfDue writes the status and the metrics, logs new nodes, and now and then logs the step.
func (r *run) publishStatusIfDue() {
	now := time.Now()
	if now.Before(r.status.nextAt) {
		return
	}
	status := r.currentStatus()
	r.status.nextAt = now.Add(statusPeriod + time.Duration(len(status.Ranks))*statusPeriodPerRank)
	r.record.SaveStatus(status)
	r.exportMetrics(status)
	r.recordNewNodes()
	if status.Step == nil {
		return
	}
	progress := &r.attempt.progress
	isDue := now.Sub(progress.loggedAt) > now.Sub(r.started)/stepLogDivisor
	if isDue && progress.steppedSinceLaunch() && progress.job.progressAt.After(progress.loggedAt) {
		progress.loggedAt = now
		r.appendEvent(record.Event{Kind: record.Progressed, Step: status.Step, Time: progress.lastStepAt})
	}
}

func (r *run) currentStatus() record.Status {
	now := time.Now()
	status := record.Status{
		Format:    record.Format,
		Time:      now,
		State:     record.Starting,
		Incidents: maps.Clone(r.status.incidentCounts),
		Ranks:     []record.RankStatus{},
	}
	a := r.attempt
	if a == nil {
		if r.attemptCount > 0 { // The next attempt is being launched.
			status.Attempt = r.attemptCount
			status.State = record.Restarting
		}
		return status
	}
	status.Attempt = a.number
	status.QuietSeconds = a.quietSeconds(&a.progress.job, now)
	status.Step, status.Rate = a.progress.job.read(now)
	status.StepSource = a.statusStepSource()
	status.Standby = a.standbyStatus()
	status.Ranks = a.rankStatuses(now)
	switch {
	case a.processesGone || r.incidents.IsOpen():
		status.State = record.Restarting
	case status.Step != nil || a.survey.Visibility.InTrainingLoop:
		status.State = record.Running
	}
	activity := diagnose.Idle
	if r.incidents.LastActivity() == diagnose.Working {
		activity = diagnose.Working
	}
	if left, due := r.machine.TimeLeft(activity); due {
		status.ActionInSeconds = new(left.Seconds())
	}
	return status
}

// statusStepSource returns the value for record.Status.StepSource.
func (a *attempt) statusStepSource() string {
	visibility := a.survey.Visibility
	if !a.progress.stepped() && (visibility.StepsUnknown || visibility.ExternalLauncher != "") {
		return record.StepsUnknown
	}
	return a.stepSource.String()
}

// quietSeconds is the time since a meter's last progress, or since the launch if the meter has seen none.
func (a *attempt) quietSeconds(meter *rateMeter, now time.Time) float64 {
	return now.Sub(cmp.Or(meter.progressAt, a.launchedAt)).Seconds()
}

// rankStatuses returns the status of each rank, with the ranks that lag behind first.
func (a *attempt) rankStatuses(now time.Time) []record.RankStatus {
	statuses := []record.RankStatus{}
	ranks := a.onNodes.Ranks()
	for number, rank := range ranks {
		meter := a.progress.ranks[number]
		if meter == nil && len(ranks) == 1 { // A lone rank's steps may come from output that names no rank.
			meter = &a.progress.job
		}
		meter = cmp.Or(meter, &rateMeter{})
		status := record.RankStatus{Rank: number, Node: rank.Node, Phase: rank.Phase, GPU: rank.GPU}
		status.QuietSeconds = a.quietSeconds(meter, now)
		status.Step, status.Rate = meter.read(now)
		statuses = append(statuses, status)
	}
	slices.SortFunc(statuses, laggingFirst)
	return statuses
}

func laggingFirst(a, b record.RankStatus) int {
	// Ranks report at different moments, so only a difference of seconds counts as a lag.
	lag := func(rank record.RankStatus) int { return int(rank.QuietSeconds / 2) }
	step := func(rank record.RankStatus) int64 { return *cmp.Or(rank.Step, new(int64(-1))) }
	return cmp.Or(cmp.Compare(lag(b), lag(a)), cmp.Compare(step(a), step(b)), cmp.Compare(a.Rank, b.Rank))
}
