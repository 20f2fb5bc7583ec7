package supervisor

import (
	"os"

	"stepwatch/record"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/node"
)

// This file opens and closes the run's record.

func (r *run) openRecord() {
	isLeader := !r.isLeaderlessAgent()
	r.record = record.Create(r.config.Dir, isLeader, func(err error) { r.log.warn(err.Error()) })
	machineID, processStart := node.Identity()
	r.record.Append(record.Event{
		Kind:           record.RunStarted,
		Format:         record.Format,
		EvidenceFormat: evidence.Format,
		Command:        r.config.Cluster.Node.Command,
		Host:           r.host,
		PID:            os.Getpid(),
		Slurm:          currentSlurmJob(),
		MachineID:      machineID,
		ProcessStart:   processStart,
	})
	r.status.recordedNodes = map[string]bool{}
	r.record.Enqueue(evidence.PrepareEncoding)
}

// recordEnd adds the last events to the record, which is closed later.
func (r *run) recordEnd(outcome record.Outcome) {
	if err := r.config.Cluster.Node.Stdout.Lost(); err != nil {
		r.warn("some of the job's output could not be written: " + err.Error())
	}
	r.guardReporting("listing the nodes", r.recordNewNodes)
	r.recordOutcome(outcome)
}

func (r *run) recordOutcome(outcome record.Outcome) {
	if r.exitCode == nil { // This is an agent whose leader is back, so the job goes on.
		outcome = ""
	}
	r.record.Append(record.Event{Kind: record.RunEnded, ExitCode: r.exitCode, Outcome: outcome})
}

func (r *run) closeRecord() {
	r.record.Close(flushTimeout)
	r.log.flush()
}

// appendEvent adds an event to the run's log, with the number of the current attempt.
func (r *run) appendEvent(event record.Event) {
	if r.attempt != nil {
		event.Attempt = r.attempt.number
	}
	r.record.Append(event)
}

// recordNewNodes adds the nodes to the run's log that the log has not listed yet.
func (r *run) recordNewNodes() {
	var joined []string
	for _, name := range r.nodes.NodeNames() {
		if !r.status.recordedNodes[name] {
			r.status.recordedNodes[name] = true
			joined = append(joined, name)
		}
	}
	if len(joined) > 0 {
		r.record.Append(record.Event{Kind: record.NodesJoined, Nodes: joined})
	}
}

// currentSlurmJob returns nil outside Slurm.
func currentSlurmJob() *record.SlurmJob {
	id := cordon.SlurmJobID()
	if id == "" {
		return nil
	}
	return &record.SlurmJob{
		ID:       id,
		RawID:    os.Getenv("SLURM_JOB_ID"),
		Name:     os.Getenv("SLURM_JOB_NAME"),
		NodeList: os.Getenv("SLURM_JOB_NODELIST"),
	}
}
