package cordon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/proc"
)

// ErrNotRunning means that the job has been cancelled, or has requeued itself.
var ErrNotRunning = errors.New("it is no longer running")

// Requeue is a plan to put a Slurm job back in the queue, perhaps with more nodes excluded.
type Requeue struct {
	// Job is the ID by which scontrol knows the job.
	Job string
	// Exclude is the job's new ExcNodeList: the nodes that were excluded before, and the bad nodes. It is empty if no
	// node is bad, and the list then stays as it is.
	Exclude string
	// Restarts is Slurm's count of the job's restarts when the plan was made. A requeue raises that count.
	Restarts int
}

// PlanRequeue returns the requeue that takes the job off some nodes. The requeue is nil outside Slurm. It is also nil
// if Slurm would refuse it or the job could never start again, and the error then says why.
func PlanRequeue(ctx context.Context, badNodes ...string) (*Requeue, error) {
	jobID := SlurmJobID()
	if jobID == "" {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, SchedulerTimeout)
	defer cancel()
	requeue, err := newSlurmClient().planRequeue(ctx, jobID, badNodes)
	if err != nil {
		return nil, fmt.Errorf("cannot requeue job %s: %w", jobID, err)
	}
	return requeue, nil
}

func (s slurmClient) planRequeue(ctx context.Context, jobID string, badNodes []string) (*Requeue, error) {
	output, err := s.run(ctx, "scontrol", "show", "job", jobID)
	if err != nil {
		return nil, err
	}
	job := parseFields(output)
	switch {
	case whyNoRequeue(job) != "":
		return nil, errors.New(whyNoRequeue(job))
	case job["JobState"] != "RUNNING":
		return nil, fmt.Errorf("%w: it is already %s", ErrNotRunning, job["JobState"])
	case len(badNodes) == 0:
		return &Requeue{Job: jobID, Restarts: restartCount(job)}, nil
	}

	// Slurm accepts any exclusion, and lets a job that no longer fits wait for ever. The next checks prevent that.
	requiredNodes, err := s.expandHostlist(ctx, job["ReqNodeList"])
	if err != nil {
		return nil, err
	}
	for _, node := range badNodes {
		if slices.Contains(requiredNodes, node) {
			return nil, fmt.Errorf("it asks for %s with --nodelist, so it would wait for ever", node)
		}
	}
	exclude := strings.Trim(job["ExcNodeList"]+","+strings.Join(badNodes, ","), ",")
	if err := s.checkEnoughNodesLeft(ctx, job, badNodes, exclude); err != nil {
		return nil, err
	}
	if err := s.checkResourcesLeft(ctx, job, exclude); err != nil {
		return nil, err
	}
	return &Requeue{Job: jobID, Exclude: exclude, Restarts: restartCount(job)}, nil
}

func restartCount(job map[string]string) int {
	count, _ := strconv.Atoi(job["Restarts"])
	return count
}

// minNodes returns the least number of nodes that a job needs. Slurm shows that number alone, or as "MIN-MAX".
func minNodes(job map[string]string) string {
	count, _, _ := strings.Cut(job["NumNodes"], "-")
	return count
}

// checkEnoughNodesLeft checks that the job's partition has the bad nodes, and enough nodes that are not excluded.
func (s slurmClient) checkEnoughNodesLeft(
	ctx context.Context, job map[string]string, badNodes []string, exclude string,
) error {
	partition := job["Partition"]
	output, err := s.run(ctx, "sinfo", "--noheader", "--Node", "--format=%N", "--partition="+partition)
	if err != nil {
		return err
	}
	partitionNodes := strings.Fields(output)
	for _, node := range badNodes {
		if !slices.Contains(partitionNodes, node) {
			return fmt.Errorf("partition %s has no node called %s; set --node-name", partition, node)
		}
	}
	excludedNodes, err := s.expandHostlist(ctx, exclude)
	if err != nil {
		return err
	}
	isExcluded := func(node string) bool { return slices.Contains(excludedNodes, node) }
	remaining := slices.DeleteFunc(partitionNodes, isExcluded)
	needed, _ := strconv.Atoi(minNodes(job))
	if len(remaining) < needed {
		if needed == 1 {
			return fmt.Errorf("partition %s would have no node left for it", partition)
		}
		return fmt.Errorf("it needs %d nodes, and partition %s would have %d left", needed, partition, len(remaining))
	}
	return nil
}

// sbatchOptions pairs the fields of "scontrol show job" with the options of sbatch that ask for the same.
var sbatchOptions = []struct{ field, option string }{
	{"Account", "--account"},
	{"QOS", "--qos"},
	{"Reservation", "--reservation"},
	{"Features", "--constraint"},
	{"MinCPUsNode", "--mincpus"},
	{"MinMemoryNode", "--mem"},
	{"TresPerNode", "--gres"},
}

// checkResourcesLeft checks that the nodes which are not excluded have what the job needs. It asks sbatch whether a
// similar job could start, and submits nothing.
func (s slurmClient) checkResourcesLeft(ctx context.Context, job map[string]string, exclude string) error {
	dryRun := []string{
		"sbatch", "--test-only", "--wrap=true", "--partition=" + job["Partition"], "--nodes=" + minNodes(job),
	}
	gresPrefixRemover := strings.NewReplacer("gres:", "", "gres/", "")
	for _, pair := range sbatchOptions {
		if value := gresPrefixRemover.Replace(job[pair.field]); value != "" && value != "0" {
			dryRun = append(dryRun, pair.option+"="+value)
		}
	}
	_, refusal := s.run(ctx, append(dryRun, "--exclude="+exclude)...)
	if refusal == nil {
		return nil
	}
	// A site may refuse the dry run for reasons of its own, so the refusal counts only if the exclusion causes it.
	if _, err := s.run(ctx, dryRun...); err == nil {
		return fmt.Errorf("no other node has what it needs (%w)", refusal)
	}
	return nil
}

// Run requeues the job. Slurm then ends the job, and this process with it.
func (r *Requeue) Run(ctx context.Context) error {
	if err := newSlurmClient().requeue(ctx, *r); err != nil {
		return fmt.Errorf("cannot requeue job %s: %w", r.Job, err)
	}
	return nil
}

// requeue requeues a job and then changes its exclusions, which Slurm allows only while the job is pending. By then
// Slurm is sending TERM to the job's processes, so one scontrol that ignores TERM gets both commands. If the second
// command is lost, the next start finds its node on the List and requeues the job again.
//
// A requeue is not safe to repeat: if only the answer was lost, a second requeue could end the job's next start. After
// a transient failure, the state of the job therefore decides which commands are sent again.
func (s slurmClient) requeue(ctx context.Context, plan Requeue) error {
	requeueCommand := fmt.Sprintf("requeue %s\n", plan.Job)
	var excludeCommand string
	if plan.Exclude != "" {
		excludeCommand = fmt.Sprintf("update JobId=%s ExcNodeList=%s\n", plan.Job, plan.Exclude)
	}
	// A requeue that takes effect late makes Slurm send TERM to the scontrol that is asking for the job's state.
	isTransient := func(err error) bool { return isTransientSlurmError(err) || proc.HelperDiedOfTERM(err) }
	firstTry := true
	return retry(ctx, isTransient, func() error {
		if firstTry {
			firstTry = false
			return s.runScript(ctx, requeueCommand+excludeCommand)
		}
		output, err := s.runOnce(ctx, "scontrol", "show", "job", plan.Job)
		if err != nil {
			return err
		}
		job := parseFields(output)
		state := job["JobState"]
		switch {
		case state == "RUNNING" && restartCount(job) == plan.Restarts: // The requeue has not taken effect.
			return s.runScript(ctx, requeueCommand+excludeCommand)
		case state == "RUNNING": // The job has been requeued, and has started again.
			return nil
		case state == "PENDING", state == "COMPLETING": // The job has been requeued, perhaps without the exclusions.
			return s.runScript(ctx, excludeCommand)
		}
		return fmt.Errorf("it is already %s", state)
	})
}
