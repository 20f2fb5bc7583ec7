package slurm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
)

// Job is a running job of the user's.
type Job struct {
	// ID names the job as squeue does, such as 5, or 5_7 for a task of an array.
	ID string
	// Parts has one part, or one for each component of a heterogeneous job.
	Parts []Part
}

// Part is an allocation in which srun can start a step.
type Part struct {
	// ID names the part as squeue does, such as 5, 5_7, or 5+1 for a component.
	ID string
	// RawID is the plain number that Slurm has given the part. Each task of an array, and each component, has its own.
	RawID string
	Nodes []string
}

// srunOptions returns the options that put a step into the part. srun knows a task of an array only by its plain
// number, and a component only by its place in the whole job.
func (p Part) srunOptions() []string {
	if job, component, isComponent := strings.Cut(p.ID, "+"); isComponent {
		return []string{"--jobid=" + job, "--het-group=" + component}
	}
	return []string{"--jobid=" + p.RawID}
}

// Nodes lists the job's nodes.
func (j Job) Nodes() []string {
	var nodes []string
	for _, part := range j.Parts {
		nodes = append(nodes, part.Nodes...)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// OnlyOn returns the job without its other nodes. It reports whether the job has that node.
func (j Job) OnlyOn(node string) (narrowed Job, hasNode bool) {
	for _, part := range j.Parts {
		if slices.Contains(part.Nodes, node) {
			part.Nodes = []string{node}
			return Job{ID: j.ID, Parts: []Part{part}}, true
		}
	}
	return Job{}, false
}

var jobAndStep = lazy.Compile(`^0*([1-9]\d{0,9}(?:[_+]\d{1,10})?)(?:\.(\d{1,10}|batch|extern|interactive))?$`)

// ParseID splits an id such as 5, 5_7, 5+1 or 5.0 into the job and the step. The step is empty if the id names none.
func ParseID(text string) (job, step string, isID bool) {
	match := jobAndStep().FindStringSubmatch(strings.TrimSpace(text))
	if match == nil {
		return "", "", false
	}
	return match[1], match[2], true
}

// FindJob asks Slurm for a job. The id of a component means the whole heterogeneous job. FindJob fails unless the job
// is running, and belongs to the user. Its errors call the job "it", so the caller must name the job.
func FindJob(ctx context.Context, id string) (Job, error) {
	output, err := runCommand(ctx, "squeue", "--noheader", "--all", "--states=all", "--jobs="+id, queueFormat)
	if err != nil && !strings.Contains(err.Error(), "Invalid job id") {
		return Job{}, err
	}
	entries, err := chooseEntries(parseQueue(output), os.Getuid())
	if err != nil {
		return Job{}, err
	}
	wholeID, _, isComponent := strings.Cut(entries[0].id, "+")
	if isComponent && wholeID != id {
		return FindJob(ctx, wholeID)
	}
	job := Job{ID: wholeID}
	for _, entry := range entries {
		names, err := runCommand(ctx, "scontrol", "show", "hostnames", entry.hostlist)
		if err != nil {
			return Job{}, err
		}
		job.Parts = append(job.Parts, Part{ID: entry.id, RawID: entry.rawID, Nodes: strings.Fields(names)})
	}
	return job, nil
}

// queueFormat asks squeue for the fields of a queueEntry. None of those fields is free text.
const queueFormat = "--format=%A|%i|%T|%U|%u|%N"

// queueEntry is one line of squeue: a job, a component of a job, or one or more tasks of an array.
type queueEntry struct {
	rawID, id string
	state     string
	uid, user string
	hostlist  string
}

func (e queueEntry) isRunning() bool { return e.state == "RUNNING" }

// parseQueue skips the lines that are no entries, such as a site's banner.
func parseQueue(output string) []queueEntry {
	var entries []queueEntry
	for line := range strings.Lines(output) {
		if f := strings.Split(strings.TrimSpace(line), "|"); len(f) == 6 {
			entry := queueEntry{rawID: f[0], id: f[1], state: f[2], uid: f[3], user: f[4], hostlist: f[5]}
			entries = append(entries, entry)
		}
	}
	return entries
}

// chooseEntries returns the running entries among those that squeue has shown for an id. The id of a whole array
// means the array's one running task.
func chooseEntries(entries []queueEntry, uid int) ([]queueEntry, error) {
	if len(entries) == 0 {
		return nil, errors.New("it has ended, or Slurm has no job with that id; squeue --me lists your jobs")
	}
	first := entries[0]
	if first.uid != strconv.Itoa(uid) {
		return nil, fmt.Errorf("it belongs to %s, and you can reach only your own jobs", first.user)
	}
	running := slices.DeleteFunc(slices.Clone(entries), func(e queueEntry) bool { return !e.isRunning() })
	switch {
	case len(running) == 0:
		return nil, whyNotRunning(entries)
	case len(running) > 1 && strings.Contains(first.id, "_"):
		const format = "it is an array with %d running tasks; name one of them, such as %s"
		return nil, fmt.Errorf(format, len(running), running[0].id)
	}
	return running, nil
}

// whyNotRunning describes entries of which none is running. An array may have tasks in several states.
func whyNotRunning(entries []queueEntry) error {
	for _, entry := range entries {
		switch entry.state {
		case "PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD":
			return fmt.Errorf("it has not started (its state is %s); try again once it is running", entry.state)
		case "SUSPENDED", "STOPPED":
			return fmt.Errorf("it is paused (its state is %s); try again once it is running", entry.state)
		}
	}
	const format = "it has ended (its state is %s); to explain a failure, give its log to stepwatch analyze"
	return fmt.Errorf(format, entries[0].state)
}
