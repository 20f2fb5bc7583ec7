package heartbeat

// This file has the lines with which the Python client reports its checkpoints, offers a rescue and asks for a hold.

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// TopicRelease ends a client's hold, and lets its training go on if a rescue has stopped it.
const TopicRelease = "release"

// TopicPrepareRescue asks a client to stop its training thread between two steps, and to check its tensors. A thread
// that has not moved for stuckAfter counts as stopped. The client refuses if that has not succeeded within timeout.
func TopicPrepareRescue(request int, stuckAfter, timeout time.Duration) string {
	return fmt.Sprintf("rescue prepare %d %.1f %.1f", request, stuckAfter.Seconds(), timeout.Seconds())
}

// TopicSaveRescue tells a client that is ready to write its checkpoint.
func TopicSaveRescue(request int) string { return fmt.Sprintf("rescue save %d", request) }

// RescueOffer is what a client that can be asked for a rescue says of itself. restart.RescueOffer explains the fields.
type RescueOffer struct {
	Refusal    string   `json:"refusal"`
	Digests    []uint32 `json:"digests"`
	World      int      `json:"world"`
	DDP        bool     `json:"ddp"`
	SeesAborts bool     `json:"sees_aborts"`
}

// RescueStage is how far a client has come with a rescue.
type RescueStage string

// A rescue goes through the first five stages in this order, and can end in either of the other two.
const (
	StageStopping RescueStage = "stopping"
	StageChecking RescueStage = "checking"
	StageReady    RescueStage = "ready"
	StageSaving   RescueStage = "saving"
	StageSaved    RescueStage = "saved"
	StageRefused  RescueStage = "refused"
	StageFailed   RescueStage = "failed"
)

// RescueState is a client's report on the latest rescue that it was asked for.
type RescueState struct {
	// Request is the number that came with the topics.
	Request int         `json:"request"`
	Stage   RescueStage `json:"stage"`
	// Reason explains a refusal or a failure.
	Reason string `json:"reason"`
	// Step is the job's own number for the step that was saved. Steps counts the client's steps since its start.
	Step  *int64 `json:"step"`
	Steps int64  `json:"steps"`
	// Path is empty if the client has written no file.
	Path string `json:"path"`
}

// Hold is a client's wait for TopicRelease.
type Hold struct {
	// Number tells a client's holds apart. It is 0 if the client does not wait.
	Number int
	// BeforeKill means that a launcher is about to kill a rank. Otherwise a rank has failed.
	BeforeKill bool
}

// applySavingLine applies a line about checkpoints, rescues or holds. isKnown is false for any other verb.
func (c *Client) applySavingLine(verb, arguments string) (isKnown, isValid bool) {
	first, rest, _ := strings.Cut(arguments, " ")
	var err error
	switch {
	case verb == "writing":
		c.Writing = ""
		if arguments != "" {
			err = json.Unmarshal([]byte(arguments), &c.Writing)
		}
	case verb == "wrote":
		c.FailedWrite = ""
		err = json.Unmarshal([]byte(arguments), &c.LastWritten)
	case verb == "write-failed":
		err = json.Unmarshal([]byte(arguments), &c.FailedWrite)
	case verb == "saved-after":
		c.StepsAtLastSave, err = strconv.ParseInt(first, 10, 64)
	case verb == "hold":
		c.Hold = Hold{Number: int(numberOrZero(first)), BeforeKill: rest == "kill"}
	case verb == "rescue" && first == "offer":
		c.RescueOffer = &RescueOffer{}
		err = json.Unmarshal([]byte(rest), c.RescueOffer)
		c.RescueOffer.Refusal = printable(c.RescueOffer.Refusal, maxErrorSize)
	case verb == "rescue" && first == "state":
		c.Rescue = RescueState{}
		err = json.Unmarshal([]byte(rest), &c.Rescue)
		c.Rescue.Reason = printable(c.Rescue.Reason, maxErrorSize)
	default:
		return false, false
	}
	return true, err == nil
}
