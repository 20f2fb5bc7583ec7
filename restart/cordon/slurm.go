package cordon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/proc"
)

// SlurmJob returns the name of our job for scontrol, or "". The plain id of an array's last task would
// mean the whole array.
func SlurmJob() string {
	if array, task := os.Getenv("SLURM_ARRAY_JOB_ID"), os.Getenv("SLURM_ARRAY_TASK_ID"); isNumber(array) && isNumber(task) {
		return array + "_" + task
	}
	if id := os.Getenv("SLURM_JOB_ID"); isNumber(id) {
		return id
	}
	return ""
}

// Requeues counts the times that Slurm has run our job before.
func Requeues() int {
	count, _ := strconv.Atoi(os.Getenv("SLURM_RESTART_COUNT"))
	return count
}

func isNumber(text string) bool {
	_, err := strconv.ParseUint(text, 10, 64)
	return err == nil
}

// fields reads the KEY=VALUE words of "scontrol show". The first line is left out, since the job's name
// is in it, and the first of each key counts, since the other free texts come last.
func fields(shown string) map[string]string {
	_, shown, _ = strings.Cut(shown, "\n")
	values := map[string]string{}
	for word := range strings.FieldsSeq(shown) {
		key, value, _ := strings.Cut(word, "=")
		if _, known := values[key]; !known {
			values[key] = strings.TrimPrefix(value, "(null)")
		}
	}
	return values
}

func expand(ctx context.Context, hostlist string) ([]string, error) {
	if hostlist == "" {
		return nil, nil
	}
	names, err := run(ctx, "scontrol", "show", "hostnames", hostlist)
	return strings.Fields(names), err
}

// Requeue puts a Slurm job back in the queue, with other exclusions.
type Requeue struct{ Job, Exclude string }

// planRequeue returns the requeue that keeps our job off some nodes, unless it could then never start.
func planRequeue(ctx context.Context, nodes []string) (*Requeue, error) {
	id := SlurmJob()
	shown, err := run(ctx, "scontrol", "show", "job", id)
	if err != nil {
		return nil, err
	}
	job := fields(shown)
	switch {
	case job["BatchFlag"] == "0":
		return nil, errors.New("only a job from sbatch can be requeued")
	case job["Requeue"] == "0":
		return nil, errors.New("the job or the cluster forbids it; submit with --requeue")
	case job["JobState"] != "RUNNING":
		return nil, fmt.Errorf("it is already %s", job["JobState"])
	}
	required, err := expand(ctx, job["ReqNodeList"])
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(nodes, func(node string) bool { return slices.Contains(required, node) }); i >= 0 {
		return nil, fmt.Errorf("it asks for %s with --nodelist, so it would wait for ever", nodes[i])
	}
	exclude := strings.Trim(job["ExcNodeList"]+","+strings.Join(nodes, ","), ",")
	if err := schedulable(ctx, job, nodes, exclude); err != nil {
		return nil, err
	}
	return &Requeue{Job: id, Exclude: exclude}, nil
}

// schedulable checks that enough nodes are left, and that they have what the job needs. Slurm accepts
// any exclusion, and then lets the job wait for ever.
func schedulable(ctx context.Context, job map[string]string, nodes []string, exclude string) error {
	listing, err := run(ctx, "sinfo", "--noheader", "--Node", "--format=%N", "--partition="+job["Partition"])
	if err != nil {
		return err
	}
	all := strings.Fields(listing)
	if i := slices.IndexFunc(nodes, func(node string) bool { return !slices.Contains(all, node) }); i >= 0 {
		return fmt.Errorf("partition %s has no node called %s; set --node-name", job["Partition"], nodes[i])
	}
	excluded, err := expand(ctx, exclude)
	if err != nil {
		return err
	}
	count, _, _ := strings.Cut(job["NumNodes"], "-")
	needed, _ := strconv.Atoi(count)
	if left := len(slices.DeleteFunc(all, func(node string) bool { return slices.Contains(excluded, node) })); left < needed {
		return fmt.Errorf("it needs %d nodes, and partition %s would have %d left", needed, job["Partition"], left)
	}

	trial := []string{"sbatch", "--test-only", "--wrap=true", "--partition=" + job["Partition"], "--nodes=" + count}
	for key, option := range map[string]string{
		"Account": "account", "QOS": "qos", "Reservation": "reservation", "Features": "constraint",
		"MinCPUsNode": "mincpus", "MinMemoryNode": "mem", "TresPerNode": "gres",
	} {
		if value := strings.NewReplacer("gres:", "", "gres/", "").Replace(job[key]); value != "" && value != "0" {
			trial = append(trial, "--"+option+"="+value)
		}
	}
	// A site may refuse the trial for reasons of its own, so only a difference that the exclusion makes counts.
	if _, refusal := run(ctx, append(trial, "--exclude="+exclude)...); refusal != nil {
		if _, err := run(ctx, trial...); err == nil {
			return fmt.Errorf("no other node has what it needs (%w)", refusal)
		}
	}
	return nil
}

// Run requeues the job, upon which Slurm ends it. Exclusions can be changed only while it is pending, so
// a single scontrol, deaf to TERM, does both. If the second is lost, the next start finds its node on the
// list and tries again.
func (r *Requeue) Run(ctx context.Context) error {
	commands := fmt.Sprintf("requeue %s\nupdate JobId=%s ExcNodeList=%s\n", r.Job, r.Job, r.Exclude)
	complaint, err := proc.Helper{Shell: `trap '' TERM HUP; exec scontrol 2>&1 >/dev/null`, Stdin: strings.NewReader(commands)}.Run(ctx)
	if text := strings.TrimSpace(string(complaint)); err != nil || text != "" {
		return fmt.Errorf("cannot requeue job %s: %s", r.Job, cmp.Or(text, fmt.Sprint(err)))
	}
	return nil
}

// drainSlurm drains a node. A reason that someone else has given stays.
func drainSlurm(ctx context.Context, node, reason string) (string, error) {
	shown, err := run(ctx, "scontrol", "show", "node", node)
	if err != nil {
		return "", err
	}
	if _, given, found := strings.Cut(shown, "\n   Reason="); found {
		given, _, _ = strings.Cut(given, "\n")
		if strings.Contains(fields(shown)["State"], "DRAIN") {
			return fmt.Sprintf("Slurm is already draining %s: %s", node, given), nil
		}
		if reason = given; strings.HasSuffix(given, "]") { // Slurm adds " [user@time]"
			reason = given[:max(strings.LastIndex(given, " ["), 0)]
		}
	}
	_, err = run(ctx, "scontrol", "update", "NodeName="+node, "State=DRAIN", "Reason="+strings.ReplaceAll(reason, `"`, "'"))
	return "drained " + node + " in Slurm", err
}
