package supervisor

import (
	"errors"
	"fmt"
	"time"

	"stepwatch/record"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/incident"
	"stepwatch/supervisor/machine"
)

// answerCommand carries out "stepwatch dump" or "stepwatch restart". It runs off the loop.
func (r *run) answerCommand(a *attempt, command control.Command) (*record.Incident, error) {
	switch {
	case a.ctx.Err() != nil:
		return nil, errors.New("it is between two attempts; try again in a moment")
	case command == control.Dump:
		return r.dump(a), nil
	case command != control.Restart:
		return nil, fmt.Errorf("its stepwatch does not know the command %q", command)
	case r.config.Machine.Observe:
		return nil, errors.New("it was started with --observe, so its stepwatch never ends the job")
	}
	externalLauncher := make(chan string, 1)
	r.postFor(a, func() {
		externalLauncher <- a.survey.Visibility.ExternalLauncher
		r.handle(machine.RestartRequested{ForAttempt: a.forAttempt()})
	})
	select {
	case program := <-externalLauncher:
		if program != "" {
			return nil, fmt.Errorf("its stepwatch cannot end the ranks that %s has started", program)
		}
	case <-a.ctx.Done():
	}
	return nil, nil
}

// dump diagnoses the job as if it were stalled. The machine does not hear of it.
func (r *run) dump(a *attempt) *record.Incident {
	judgement := r.judge(a.onNodes.Snapshot(a.ctx))
	dumped := incident.FromJudgement(r.host, a.onNodes.Number(), judgement, time.Now())
	statuses := make(chan record.Status, 1)
	r.post(func() {
		statuses <- record.Status{Step: a.progress.step, QuietSeconds: a.quietSeconds(&a.progress.job, time.Now())}
	})
	select {
	case status := <-statuses:
		dumped.Step = status.Step
		dumped.QuietSeconds = status.QuietSeconds
	case <-a.ctx.Done():
	}
	return new(record.Redacted(dumped))
}
