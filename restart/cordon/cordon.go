// Package cordon moves a job off a bad node, and keeps later jobs off that node. Since this package runs Slurm's
// commands, it also reads the job's time limit, and requeues the job before that limit. Package restart decides which
// nodes are bad, and this package carries the decision out.
//
// Begin with Config, whose methods are the steps of a cordon: Reserve counts the node against --max-cordons, and
// Cordon puts the node on the user's List and drains it in Slurm or Kubernetes. PlanRequeue then prepares the Slurm
// requeue. When a job starts, LeaveIfCordoned checks its nodes against the List.
//
// The List is usually on a file server, so any function that touches the List can hang. Calls to a scheduler have a
// deadline, and are retried within that deadline (retry.go).
package cordon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/guard"
)

// Mode is the value of --cordon, which says how far a cordon goes.
type Mode string

// The modes.
const (
	Off   Mode = "off"   // Cordon nothing.
	Avoid Mode = "avoid" // Keep this user's jobs off the node.
	Drain Mode = "drain" // Also take the node out of the cluster.
)

// SchedulerTimeout is the deadline of one operation on a scheduler, such as a drain, with all its calls and retries.
const SchedulerTimeout = 30 * time.Second

// FileServerTimeout is how long the start of a job waits for a file server.
const FileServerTimeout = 3 * time.Second

// Config holds the user's cordon settings.
type Config struct {
	Mode Mode
	// For is how long an entry stays on the List. The value 0 means until the user clears the entry.
	For time.Duration
	// MaxCordons limits the number of nodes that the job may cordon.
	MaxCordons int
	// Job is the name under which the job's cordons are counted. See JobName.
	Job string
}

// Reserve counts a node against the job's limit of cordons. An error means that the node must not be cordoned, and
// says why.
//
// If the count cannot be stored, the cordon is allowed. Cordon then enforces the limit in other ways.
func (c Config) Reserve(node string) error {
	if c.Mode == Off {
		return errors.New("--cordon is off")
	}
	list, err := UserList()
	if err != nil {
		return nil
	}
	reserved, earlierNodes, err := list.reserve(c.Job, node, c.MaxCordons)
	switch {
	case reserved, err != nil:
		return nil
	case len(earlierNodes) == 0:
		return errors.New("--max-cordons is 0")
	}
	const refusal = "this job has already cordoned %s and reached --max-cordons, so the job itself may be at fault"
	return fmt.Errorf(refusal, strings.Join(earlierNodes, ", "))
}

// Cordon puts a node on the user's List and drains the node, as far as the mode and the user's permissions allow.
// Cordon calls notify with a message about each step.
//
// The result says whether the job may be requeued. If the List cannot be written, the job's cordons are not counted,
// so Slurm's count of requeues takes their place. That keeps a job from being requeued for ever.
func (c Config) Cordon(ctx context.Context, entry Entry, notify func(string)) (mayRequeue bool) {
	entry.Time = time.Now()
	entry.Job = c.Job
	until := "until you clear it"
	if c.For > 0 {
		entry.Expires = entry.Time.Add(c.For)
		until = "until " + entry.Expires.Format(time.DateTime)
	}

	err := addToUserList(entry)
	listed := err == nil
	if listed {
		notify(fmt.Sprintf("%s is on your list of bad nodes %s; see stepwatch nodes", entry.Node, until))
	} else {
		notify(err.Error())
	}

	if c.Mode == Drain && CheckNodeName(entry.Node) == nil {
		message, err := c.drain(ctx, entry, listed)
		if err != nil {
			message = fmt.Sprintf("cannot drain %s, so it is only avoided: %v", entry.Node, err)
		}
		notify(message)
	}
	return listed || RequeueCount() < c.MaxCordons
}

func addToUserList(entry Entry) error {
	list, err := UserList()
	if err != nil {
		return err
	}
	if err := CheckNodeName(entry.Node); err != nil {
		return err
	}
	return list.Add(entry)
}

// drain takes a node out of the cluster, and returns a message that says so. counted says whether the List has
// counted this cordon against the job's limit. Kubernetes does not need that count, because it keeps its own.
func (c Config) drain(ctx context.Context, entry Entry, counted bool) (message string, err error) {
	ctx, cancel := context.WithTimeout(ctx, SchedulerTimeout)
	defer cancel()
	reason := "stepwatch: " + entry.Reason
	switch {
	case SlurmJobID() != "" && counted:
		return newSlurmClient().drain(ctx, entry.Node, reason)
	case SlurmJobID() != "":
		return "", errors.New("the job's cordons cannot be counted against --max-cordons")
	case inKubernetes():
		client, err := connectToKubernetes(ctx)
		if err != nil {
			return "", err
		}
		return client.cordon(ctx, entry.Node, reason, c.Job, c.MaxCordons)
	}
	return "", errors.New("the job runs under neither Slurm nor Kubernetes")
}

// LeaveIfCordoned checks the job's nodes against the user's List when the job starts. It returns a requeue if one of
// the nodes is listed and the job can run elsewhere, and otherwise nil. Neither a hung file server nor a hung
// scheduler blocks the call for long.
func (c Config) LeaveIfCordoned(ctx context.Context, localNode string, notify func(string)) *Requeue {
	list, err := UserList()
	if err != nil || c.Mode == Off {
		return nil
	}
	entries := guard.WithTimeout(FileServerTimeout, nil, func() *[]Entry {
		readable, _ := list.Entries()
		return &readable
	})
	if entries == nil {
		const warning = "warning: %s does not answer, so the job starts without checking your list of bad nodes"
		notify(fmt.Sprintf(warning, list))
		return nil
	}

	// A requeue truncates the job's output, which held the message on why the job moved, so the message is repeated.
	for _, entry := range *entries {
		if entry.Job == c.Job && entry.Node != localNode && RequeueCount() > 0 {
			notify(fmt.Sprintf("this job has left %s: %s", entry.Node, entry.Reason))
		}
	}

	ctx, cancel := context.WithTimeout(ctx, SchedulerTimeout)
	defer cancel()
	listed := entriesAboutJob(ctx, *entries, localNode)
	if len(listed) == 0 {
		return nil
	}
	requeue, err := PlanRequeue(ctx, NodeNames(listed)...)
	first := listed[0]
	message := fmt.Sprintf("%s is on your list of bad nodes: %s", first.Node, first.Reason)
	if requeue == nil {
		message = "warning: " + message + "; once it is repaired, run stepwatch nodes clear " + first.Node
	}
	notify(message)
	if err != nil {
		notify(err.Error())
	}
	return requeue
}

// entriesAboutJob keeps the entries that name the local node or another node of the job's Slurm allocation.
func entriesAboutJob(ctx context.Context, entries []Entry, localNode string) []Entry {
	jobNodes := []string{localNode}
	if len(entries) > 0 && SlurmJobID() != "" {
		allocated, _ := newSlurmClient().expandHostlist(ctx, os.Getenv("SLURM_JOB_NODELIST"))
		jobNodes = append(jobNodes, allocated...)
	}
	return slices.DeleteFunc(entries, func(entry Entry) bool { return !slices.Contains(jobNodes, entry.Node) })
}
