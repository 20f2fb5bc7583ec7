// Package cordon gets a job off a bad node, and keeps it off: through the user's list of nodes, Slurm,
// Kubernetes, or a command of the user's. Any call can hang on a file server.
package cordon

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
)

// Mode is how far a cordon goes.
type Mode string

// The modes.
const (
	Off   Mode = "off"
	Avoid Mode = "avoid" // keep this user's jobs off the node
	Drain Mode = "drain" // also take it out of the cluster
)

// SchedulerPatience is the deadline of each errand to a scheduler.
const SchedulerPatience = 30 * time.Second

// StartPatience is how long the start of a job waits for a file server.
const StartPatience = 3 * time.Second

// Config is what the user has asked for.
type Config struct {
	Mode Mode
	// For is how long an entry lasts, or 0 for ever.
	For time.Duration
	// MaxCordons caps the nodes that Job may cordon.
	MaxCordons int
	Job        string
}

// NodeName returns the name by which a scheduler is likely to know this node.
func NodeName() string {
	host, _ := os.Hostname()
	return cmp.Or(os.Getenv("SLURMD_NODENAME"), os.Getenv("NODE_NAME"), host)
}

// JobName returns a name that stays the same when a job is run again: Slurm's id of the job or its
// array, or else a digest of the command and its folder.
func JobName(command []string) string {
	if id, _, _ := strings.Cut(SlurmJob(), "_"); id != "" {
		return strings.TrimPrefix(os.Getenv("SLURM_CLUSTER_NAME")+"-"+id, "-")
	}
	// Getwd prefers $PWD, which keeps symbolic links, but asks the file server whether $PWD is right.
	dir := guard.WithTimeout(StartPatience, os.Getenv("PWD"), func() string {
		dir, _ := os.Getwd()
		return dir
	})
	return Digest(dir, command)
}

// Digest is a short name for some values, fit for a file or a label.
func Digest(values ...any) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", values)))[:12]
}

// Reserve asks for leave to cordon a node. The error says why there is none.
func (c Config) Reserve(node string) error {
	if c.Mode == Off {
		return errors.New("--cordon is off")
	}
	list, err := UserList()
	if err != nil {
		return nil // see Cordon
	}
	granted, earlier, err := list.Claim(c.Job, node, c.MaxCordons)
	switch {
	case granted, err != nil:
		return nil
	case len(earlier) == 0:
		return errors.New("--max-cordons is 0")
	}
	return fmt.Errorf("this job has already cordoned %s, which is --max-cordons, so the fault may be its own", strings.Join(earlier, ", "))
}

// Cordon lists a node and drains it, as far as the mode and the user's rights go, and tells of each step.
// It reports whether a requeue stays within the cap. Without the list, only Slurm's count can say so.
func (c Config) Cordon(ctx context.Context, entry Entry, tell func(string)) (bounded bool) {
	entry.Time, entry.Job = time.Now(), c.Job
	until := "until you clear it"
	if c.For > 0 {
		entry.Expires = entry.Time.Add(c.For)
		until = "until " + entry.Expires.Format(time.DateTime)
	}
	list, err := UserList()
	if err == nil {
		err = CheckName(entry.Node)
	}
	if err == nil {
		err = list.Add(entry)
	}
	counted := err == nil
	if bounded = counted || Requeues() < c.MaxCordons; counted {
		tell(fmt.Sprintf("%s is on your list of bad nodes %s; see stepwatch nodes", entry.Node, until))
	} else {
		tell(err.Error())
	}
	if c.Mode != Drain || CheckName(entry.Node) != nil {
		return bounded
	}

	ctx, cancel := context.WithTimeout(ctx, SchedulerPatience)
	defer cancel()
	var done string
	switch reason := "stepwatch: " + entry.Reason; {
	case SlurmJob() != "" && counted:
		done, err = drainSlurm(ctx, entry.Node, reason)
	case SlurmJob() != "":
		err = errors.New("the job's cordons cannot be counted")
	case inKubernetes():
		done, err = drainKubernetes(ctx, entry.Node, reason, c.Job, c.MaxCordons)
	default:
		err = errors.New("the job runs under neither Slurm nor Kubernetes")
	}
	if err != nil {
		done = fmt.Sprintf("cannot drain %s, so it is only avoided: %v", entry.Node, err)
	}
	tell(done)
	return bounded
}

// PlanRequeue returns the requeue that takes the job off these nodes. It is nil outside Slurm, and where
// the error says why there can be none.
func PlanRequeue(ctx context.Context, nodes ...string) (*Requeue, error) {
	if SlurmJob() == "" {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, SchedulerPatience)
	defer cancel()
	requeue, err := planRequeue(ctx, nodes)
	if err != nil {
		return nil, fmt.Errorf("cannot requeue job %s: %w", SlurmJob(), err)
	}
	return requeue, nil
}

// LeaveIfCordoned consults the list at the start of a job. It returns a requeue if one of its nodes is on it, and the
// job can go elsewhere. Neither a hung file server nor a hung scheduler blocks it for long.
func (c Config) LeaveIfCordoned(ctx context.Context, node string, tell func(string)) *Requeue {
	list, err := UserList()
	if err != nil || c.Mode == Off {
		return nil
	}
	listing := guard.WithTimeout(StartPatience, nil, func() *[]Entry {
		entries, _ := list.Entries()
		return &entries
	})
	if listing == nil {
		tell(fmt.Sprintf("warning: %s does not answer, so the job starts without a look at your list of bad nodes", list))
		return nil
	}
	entries := *listing
	ctx, cancel := context.WithTimeout(ctx, SchedulerPatience)
	defer cancel()
	// A requeue truncates the job's output, and with it our word on why.
	for _, entry := range entries {
		if entry.Job == c.Job && entry.Node != node && Requeues() > 0 {
			tell(fmt.Sprintf("this job has left %s: %s", entry.Node, entry.Reason))
		}
	}
	ours := []string{node}
	if len(entries) > 0 && SlurmJob() != "" {
		allocated, _ := expand(ctx, os.Getenv("SLURM_JOB_NODELIST"))
		ours = append(ours, allocated...)
	}
	if entries = slices.DeleteFunc(entries, func(e Entry) bool { return !slices.Contains(ours, e.Node) }); len(entries) == 0 {
		return nil
	}
	node = entries[0].Node
	listed := fmt.Sprintf("%s is on your list of bad nodes: %s", node, entries[0].Reason)
	requeue, err := PlanRequeue(ctx, Names(entries)...)
	if requeue == nil {
		listed = "warning: " + listed + "; if it is mended: stepwatch nodes clear " + node
	}
	if tell(listed); err != nil {
		tell(err.Error())
	}
	return requeue
}

// run runs a scheduler's command.
func run(ctx context.Context, argv ...string) (string, error) {
	output, err := proc.Helper{Shell: `exec "$@"`, Args: argv}.Run(ctx)
	if err != nil {
		err = fmt.Errorf("%s: %w", argv[0], err)
	}
	return string(output), err
}
