package doctor

// This file has the job that is run through a user's command, and reads that job's reports.

import (
	_ "embed"
	"encoding/hex"
	"encoding/json"
	"os"
	"strings"

	"stepwatch/launcher"
)

//go:embed tinyjob.py
var tinyJobSource []byte

const (
	tinyJobProcessName = "python-doctor"
	reportPrefix       = "doctor-report "
)

// tinyJobArgument returns the value for Python's -c. It has no white space, so it survives a wrapper's unquoted $@.
func tinyJobArgument() string {
	return "exec(bytes.fromhex('" + hex.EncodeToString(tinyJobSource) + "'))"
}

// hookState says whether the hook has loaded in the tiny job, or why not. The job also sends this number as the step
// of its heartbeat, so the numbers are unlikely in a real training. tinyjob.py has the same numbers.
type hookState int64

const (
	hookLoaded hookState = 7700001 + iota
	hookOldPython
	hookNoSite
	hookIgnoresEnvironment
	hookPathReplaced
	hookNotRun
)

func isTinyJobStep(step int64) bool {
	return hookLoaded <= hookState(step) && hookState(step) <= hookNotRun
}

// These say how far the tiny job has got with the heartbeat socket.
const (
	socketMissing     = "missing"
	socketUnreachable = "unreachable"
	socketConnected   = "connected"
)

// taskReport is the line that each task of the tiny job prints.
type taskReport struct {
	Hook   hookState `json:"hook"`
	Socket string    `json:"socket"`
	// Task has the launcher's variables, as NAME=value.
	Task []string `json:"task"`
}

// parseReport finds a report in a line of output, which a launcher may have given a prefix.
func parseReport(line string) (report taskReport, found bool) {
	_, text, found := strings.Cut(line, reportPrefix)
	return report, found && json.NewDecoder(strings.NewReader(text)).Decode(&report) == nil
}

// taskCount returns how many tasks the command has started. A launcher that has started doctor itself does not count.
func (r taskReport) taskCount() int {
	isOwnStep := launcher.StepName(r.Task) == launcher.StepName(os.Environ())
	if isOwnStep && launcher.TaskOf(os.Environ()).Launched {
		return 1
	}
	return launcher.TaskOf(r.Task).Count
}
