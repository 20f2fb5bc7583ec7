package cordon

// This file asks Slurm how long the job may still run.

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// TimeLimit is what Slurm says about the job's time.
type TimeLimit struct {
	// Limit is 0 if the job may run for any time.
	Limit time.Duration
	// Left is negative once the limit has passed. Slurm enforces a limit up to a minute late.
	Left time.Duration
	// IsRunning is false once the job has been cancelled or requeued.
	IsRunning bool
	// TimedOut means that Slurm is ending the job because of the limit.
	TimedOut bool
	// CannotRequeueReason says why Slurm would refuse to requeue the job, or is empty.
	CannotRequeueReason string
}

// ReadTimeLimit returns the time limit of the Slurm job in which this process runs.
func ReadTimeLimit(ctx context.Context) (TimeLimit, error) {
	ctx, cancel := context.WithTimeout(ctx, SchedulerTimeout)
	defer cancel()
	limit, err := newSlurmClient().readTimeLimit(ctx, SlurmJobID())
	if err != nil {
		return TimeLimit{}, fmt.Errorf("cannot read the time limit of job %s: %w", SlurmJobID(), err)
	}
	return limit, nil
}

// readTimeLimit works with the job's run time, since the form of its EndTime depends on SLURM_TIME_FORMAT and the zone.
func (s slurmClient) readTimeLimit(ctx context.Context, jobID string) (TimeLimit, error) {
	output, err := s.run(ctx, "scontrol", "show", "job", jobID)
	if err != nil {
		return TimeLimit{}, err
	}
	job := parseFields(output)
	result := TimeLimit{
		IsRunning:           job["JobState"] == "RUNNING",
		TimedOut:            job["JobState"] == "TIMEOUT" || job["Reason"] == "TimeLimit",
		CannotRequeueReason: whyNoRequeue(job),
	}
	if job["TimeLimit"] == "UNLIMITED" {
		return result, nil
	}
	result.Limit, err = parseSlurmDuration(job["TimeLimit"])
	if err != nil {
		return TimeLimit{}, err
	}
	runTime, err := parseSlurmDuration(job["RunTime"])
	result.Left = result.Limit - runTime
	return result, err
}

// whyNoRequeue says why Slurm never requeues a job, or returns "".
func whyNoRequeue(job map[string]string) string {
	switch {
	case job["BatchFlag"] == "0":
		return "only a job from sbatch can be requeued"
	case job["Requeue"] == "0":
		return "the job or the cluster forbids it; submit with --requeue"
	}
	return ""
}

// parseSlurmDuration reads a time such as 01:30:00 or 2-01:30:00.
func parseSlurmDuration(text string) (time.Duration, error) {
	days := 0
	clock := text
	if before, after, hasDays := strings.Cut(text, "-"); hasDays {
		days, _ = strconv.Atoi(before)
		clock = after
	}
	var hours, minutes, seconds int
	if _, err := fmt.Sscanf(clock, "%d:%d:%d", &hours, &minutes, &seconds); err != nil {
		return 0, fmt.Errorf("scontrol has printed %q, which is not a duration", text)
	}
	return time.Duration(((days*24+hours)*60+minutes)*60+seconds) * time.Second, nil
}
