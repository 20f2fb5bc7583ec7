package flightrecorder

import (
	"encoding/json"
	"fmt"
)

// jsonDump is a dump in JSON. PyTorch writes the counts of a group as strings, and a converted pickle has them as
// numbers. json.Number takes both.
type jsonDump struct {
	Entries []jsonEntry `json:"entries"`
	Config  map[string]struct {
		Ranks string `json:"ranks"`
	} `json:"pg_config"`
	Status map[string]struct {
		LastEnqueued  json.Number `json:"last_enqueued_collective"`
		LastCompleted json.Number `json:"last_completed_collective"`
	} `json:"pg_status"`
}

type jsonEntry struct {
	GroupID          json.Number `json:"pg_id"`
	Group            [1]string   `json:"process_group"`
	Name             string      `json:"profiling_name"`
	CollectiveNumber int64       `json:"collective_seq_id"`
	// OldNumber is the one number that PyTorch 2.3 has for all kinds of operations.
	OldNumber   int64           `json:"seq_id"`
	P2PNumber   int64           `json:"p2p_seq_id"`
	IsP2P       bool            `json:"is_p2p"`
	State       string          `json:"state"`
	Retired     bool            `json:"retired"`
	InputSizes  json.RawMessage `json:"input_sizes"`
	InputDtypes json.RawMessage `json:"input_dtypes"`
	Frames      json.RawMessage `json:"frames"`
}

// ReadJSON reads a dump as PyTorch's _dump_nccl_trace_json or its debug server returns it.
func ReadJSON(data []byte) (Dump, error) {
	var document jsonDump
	if err := json.Unmarshal(data, &document); err != nil {
		return Dump{}, fmt.Errorf("it is not a flight recorder dump in JSON: %w", err)
	}
	if document.Entries == nil && document.Config == nil {
		return Dump{}, ErrNoDump
	}
	dump := Dump{ranksOfGroup: map[string]string{}, status: map[string]groupStatus{}}
	for name, config := range document.Config {
		dump.ranksOfGroup[name] = config.Ranks
	}
	for id, counts := range document.Status {
		lastEnqueued, _ := counts.LastEnqueued.Int64()
		lastCompleted, _ := counts.LastCompleted.Int64()
		dump.status[id] = groupStatus{lastEnqueued: lastEnqueued, lastCompleted: lastCompleted}
	}
	for i := range document.Entries {
		e := &document.Entries[i]
		if e.Name == "" {
			return Dump{}, errBadEntry(i)
		}
		dump.entries = append(dump.entries, entry{
			groupID:          e.GroupID.String(),
			group:            e.Group[0],
			name:             e.Name,
			collectiveNumber: max(e.CollectiveNumber, e.OldNumber),
			p2pNumber:        e.P2PNumber,
			isP2P:            e.IsP2P,
			completed:        e.State == "completed",
			retired:          e.Retired,
			details:          e.details,
		})
	}
	return dump, nil
}

// details leaves out a value of the wrong type, as detailsOf does.
func (e *jsonEntry) details() entryDetails {
	var details entryDetails
	var frames []struct {
		Name     string `json:"name"`
		Filename string `json:"filename"`
		Line     int64  `json:"line"`
	}
	_ = json.Unmarshal(e.InputSizes, &details.inputSizes)
	_ = json.Unmarshal(e.InputDtypes, &details.inputDtypes)
	_ = json.Unmarshal(e.Frames, &frames)
	for _, frame := range firstListed(frames) {
		details.frames = append(details.frames, newFrame(frame.Name, frame.Filename, frame.Line))
	}
	return details
}
