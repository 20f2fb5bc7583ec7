// Package record writes and reads what stepwatch stores: run directories, and the state that outlasts a requeue.
// docs/record.md describes the formats.
//
// A Writer appends the Events of a run to its log, and saves each Incident in a folder. Read turns such a directory
// back into a Run, and List finds all of a user's runs. Redacted removes the job's secrets from any value before the
// value is stored or shown.
package record

// Format is the version of all that is stored, apart from evidence files, which carry a version of their own.
// Format changes only if an old reader would misread a new record.
const Format = 1

// These are the names in a run directory.
const (
	eventsFile   = "events.jsonl"
	statusFile   = "status.json"
	incidentsDir = "incidents"
	// incidentFile, stacksFile and evidenceFile are in the folder of each incident.
	incidentFile = "incident.json"
	stacksFile   = "stacks.txt"
	evidenceFile = "evidence" + EvidenceExtension
	// evidenceDir holds the evidence that belongs to no incident.
	evidenceDir = "evidence"
	// nodesDir holds a folder for each agent that has lost its leader, and has kept a record of its own.
	nodesDir = "nodes"
)
