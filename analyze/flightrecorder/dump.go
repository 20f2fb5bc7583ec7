// Package flightrecorder reads the dumps of PyTorch's flight recorder, which lists the last operations of one rank.
//
// A dump is a pickle (pickle.go) or JSON (json.go). Both become a Dump, and recording.go works out from that what the
// rank was waiting for. A pickle is read as plain data: nothing that it names is ever imported or called.
package flightrecorder

import (
	"errors"
	"fmt"

	"stepwatch/joblog"
	"stepwatch/probes/stacks"
)

// Dump is the part of one rank's dump that a diagnosis needs.
type Dump struct {
	// entries has the oldest operation first.
	entries []entry
	// ranksOfGroup has the members of each process group, as a list in JSON, by the group's name.
	ranksOfGroup map[string]string
	// status has the counts of each process group, by the id that this rank has for the group.
	status map[string]groupStatus
}

// entry is one operation.
type entry struct {
	// groupID is this rank's number for the process group, and group is the name that all ranks have for it.
	groupID string
	group   string
	// name is, for example, "nccl:all_reduce" or "nccl:send 0->1".
	name             string
	collectiveNumber int64
	p2pNumber        int64
	isP2P            bool
	// completed means that the GPU was seen to finish the operation. retired means that PyTorch no longer follows it.
	completed bool
	retired   bool
	// details are decoded only for the few entries that are shown.
	details func() entryDetails
}

type entryDetails struct {
	inputSizes  [][]int64
	inputDtypes []string
	// frames has the innermost call first.
	frames []stacks.Frame
}

type groupStatus struct {
	lastEnqueued  int64
	lastCompleted int64
}

// ErrNoDump means that a file is valid in its format, but holds something else.
var ErrNoDump = errors.New(`it is not a flight recorder dump: it has neither "entries" nor "pg_config"`)

func errBadEntry(index int) error {
	return fmt.Errorf(`it is not a flight recorder dump: entry %d has no "profiling_name"`, index)
}

func newFrame(function, file string, line int64) stacks.Frame {
	return stacks.Frame{Function: function, File: file, Line: int(line), Native: !joblog.IsPythonFile(file)}
}
