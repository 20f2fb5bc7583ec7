package flightrecorder

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"

	"github.com/nlpodyssey/gopickle/pickle"
	"github.com/nlpodyssey/gopickle/types"

	"stepwatch/internal/guard"
)

// maxListed bounds each list and dictionary within an entry. A pickle can repeat a long one many times, at no cost in
// size.
const maxListed = 256

// ReadPickle reads a dump as PyTorch writes it after a timeout.
func ReadPickle(data []byte) (Dump, error) {
	if err := checkPlainData(data); err != nil {
		return Dump{}, err
	}
	var document any
	var err error
	unpickler := pickle.NewUnpickler(bytes.NewReader(withRepeatsShared(data)))
	panicked := guard.Catch("decoding it", func() { document, err = unpickler.Load() })
	if err != nil || panicked != nil {
		return Dump{}, fmt.Errorf("it is a damaged pickle: %w", cmp.Or(err, panicked))
	}
	entries := valueOf(document, "entries")
	groups := valueOf(document, "pg_config")
	if entries == nil && groups == nil {
		return Dump{}, ErrNoDump
	}

	dump := Dump{ranksOfGroup: map[string]string{}, status: map[string]groupStatus{}}
	for _, group := range dictOf(groups) {
		dump.ranksOfGroup[textOf(group.Key)] = textOf(valueOf(group.Value, "ranks"))
	}
	for _, status := range dictOf(valueOf(document, "pg_status")) {
		dump.status[textOf(status.Key)] = groupStatus{
			lastEnqueued:  integerOf(valueOf(status.Value, "last_enqueued_collective")),
			lastCompleted: integerOf(valueOf(status.Value, "last_completed_collective")),
		}
	}
	dump.entries = make([]entry, len(listOf(entries)))
	for i, fields := range listOf(entries) {
		dump.entries[i] = entryOf(fields)
		if dump.entries[i].name == "" {
			return Dump{}, errBadEntry(i)
		}
	}
	return dump, nil
}

func entryOf(fields any) entry {
	e := entry{details: func() entryDetails { return detailsOf(fields) }}
	for _, field := range firstListed(dictOf(fields)) {
		switch key, _ := field.Key.(string); key {
		case "pg_id":
			e.groupID = textOf(field.Value)
		case "process_group":
			if group := listOf(field.Value); len(group) > 0 {
				e.group = textOf(group[0])
			}
		case "profiling_name":
			e.name = textOf(field.Value)
		case "collective_seq_id", "seq_id":
			e.collectiveNumber = integerOf(field.Value)
		case "p2p_seq_id":
			e.p2pNumber = integerOf(field.Value)
		case "is_p2p":
			e.isP2P, _ = field.Value.(bool)
		case "state":
			e.completed = textOf(field.Value) == "completed"
		case "retired":
			e.retired, _ = field.Value.(bool)
		}
	}
	return e
}

func detailsOf(fields any) entryDetails {
	var details entryDetails
	for _, sizes := range firstListed(listOf(valueOf(fields, "input_sizes"))) {
		var dimensions []int64
		for _, size := range firstListed(listOf(sizes)) {
			dimensions = append(dimensions, integerOf(size))
		}
		details.inputSizes = append(details.inputSizes, dimensions)
	}
	for _, dtype := range firstListed(listOf(valueOf(fields, "input_dtypes"))) {
		details.inputDtypes = append(details.inputDtypes, textOf(dtype))
	}
	for _, frame := range firstListed(listOf(valueOf(fields, "frames"))) {
		function := textOf(valueOf(frame, "name"))
		file := textOf(valueOf(frame, "filename"))
		details.frames = append(details.frames, newFrame(function, file, integerOf(valueOf(frame, "line"))))
	}
	return details
}

// firstListed cuts a list down to maxListed values.
func firstListed[S ~[]E, E any](values S) S { return values[:min(len(values), maxListed)] }

// The functions below return a zero value if the pickle has a value of another type.

func dictOf(value any) types.Dict {
	if dict, isDict := value.(*types.Dict); isDict {
		return *dict
	}
	return nil
}

func valueOf(dict any, key string) any {
	for _, field := range firstListed(dictOf(dict)) {
		if name, _ := field.Key.(string); name == key {
			return field.Value
		}
	}
	return nil
}

func listOf(value any) []any {
	switch list := value.(type) {
	case *types.List:
		return *list
	case *types.Tuple:
		return *list
	}
	return nil
}

func textOf(value any) string {
	if number, isNumber := value.(int); isNumber {
		return strconv.Itoa(number)
	}
	text, _ := value.(string)
	return text
}

func integerOf(value any) int64 {
	number, _ := value.(int)
	return int64(number)
}
