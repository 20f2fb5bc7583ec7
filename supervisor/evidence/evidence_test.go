package evidence

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/machine"
)

// runningMachine returns a machine whose job has been launched, and never times out.
func runningMachine() *machine.Machine {
	m := machine.New(machine.Config{})
	m.Handle(0, machine.Ticked{})
	m.Handle(0, machine.Checked{})
	return m
}

// recordLooks records one look a second, with nine ticks between two looks.
func recordLooks(count int, lookAt func(second int) diagnose.Look) *Recording {
	recorder := NewRecorder(runningMachine(), Run{Host: "gpu-17"})
	compactor := NewCompactor()
	for second := range count {
		at := time.Duration(second) * time.Second
		recorder.Handle(Input{At: at, Event: machine.Looked{}, Look: compactor.Compact(lookAt(second), second == 0)})
		for tick := range time.Duration(9) {
			recorder.Handle(Input{At: at + (tick+1)*100*time.Millisecond, Event: machine.Ticked{}})
		}
	}
	return recorder.Take()
}

func lookAtProcesses(processes ...stacks.Process) diagnose.Look {
	node := diagnose.NodeLook{Name: "gpu-17", Sample: diagnose.Sample{Processes: processes}}
	return diagnose.Look{Nodes: []diagnose.NodeLook{node}}
}

func fileOf(look diagnose.Look) *File {
	return recordLooks(1, func(int) diagnose.Look { return look }).File(Outcome{})
}

func throughDisk(t *testing.T, file *File) *File {
	t.Helper()
	data, err := file.Encode()
	if err == nil {
		file, err = Decode(bytes.NewReader(data))
	}
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func inputsOf(file *File) []Input {
	var inputs []Input
	for _, segment := range file.LoadSegments() {
		inputs = slices.AppendSeq(inputs, segment.Inputs)
	}
	return inputs
}

func asJSON(value any) string {
	data, _ := json.Marshal(value)
	return string(data)
}

// fill gives every exported field below a value the content 1, or "text".
func fill(value reflect.Value) {
	switch {
	case value.Type() == reflect.TypeFor[time.Time]():
		value.Set(reflect.ValueOf(time.Unix(1, 1).UTC()))
	case value.CanInt():
		value.SetInt(1)
	case value.CanUint():
		value.SetUint(1)
	case value.CanFloat():
		value.SetFloat(1)
	case value.Kind() == reflect.Bool:
		value.SetBool(true)
	case value.Kind() == reflect.String:
		value.SetString("text")
	case value.Kind() == reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		fill(value.Elem())
	case value.Kind() == reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 1, 1))
		fill(value.Index(0))
	case value.Kind() == reflect.Map:
		key := reflect.New(value.Type().Key()).Elem()
		element := reflect.New(value.Type().Elem()).Elem()
		fill(key)
		fill(element)
		value.Set(reflect.MakeMap(value.Type()))
		value.SetMapIndex(key, element)
	case value.Kind() == reflect.Struct:
		for field, content := range value.Fields() {
			if field.IsExported() {
				fill(content)
			}
		}
	}
}

func filled[T any]() (value T) {
	fill(reflect.ValueOf(&value).Elem())
	return value
}

func filledLook() diagnose.Look {
	look := filled[diagnose.Look]()
	look.Nodes[0].Sample.Processes[0].Descriptors = stacks.Descriptors{} // FindPeers drops them before any rule runs.
	look.Nodes[0].Sample.Processes[0].Threads[0].InnerID = 0             // The node has translated all ids by then.
	look.Nodes[0].Sample.Processes[0].Threads[0].Frames[0].Variables = 0 // The node's survey has taken them.
	return look
}

// This test fails when a type that the rules read gains a field which is not stored.
func TestEveryFactSurvivesStorage(t *testing.T) {
	look := filledLook()
	ending := filled[diagnose.Ending]()
	recorder := NewRecorder(runningMachine(), Run{})
	recorder.Handle(Input{Event: machine.Looked{}, Look: NewCompactor().Compact(look, true)})
	ending.Nodes[0].Exit.Sample.Processes = nil // A node whose processes are gone lists none.
	recorder.Handle(Input{Event: machine.ProcessesGone{}, Ending: &ending})

	inputs := inputsOf(throughDisk(t, recorder.Take().File(Outcome{})))
	if got := inputs[0].Look.Expand(); !reflect.DeepEqual(got, look) || !inputs[0].Look.Fresh {
		t.Errorf("the look has become\n%+v\nfrom\n%+v", got, look)
	}
	if got := *inputs[1].Ending; !reflect.DeepEqual(got, ending) {
		t.Errorf("the ending has become\n%s\nfrom\n%s", asJSON(got), asJSON(ending))
	}
	if !reflect.DeepEqual(look, filledLook()) {
		t.Error("storing the look has changed the original")
	}
}

func TestEveryEventOfTheMachineCanBeStored(t *testing.T) {
	source, err := parser.ParseFile(token.NewFileSet(), "../machine/events.go", nil, parser.SkipObjectResolution)
	if err != nil {
		t.Fatal(err)
	}
	var events []string
	for node := range ast.Preorder(source) {
		if spec, ok := node.(*ast.TypeSpec); ok && spec.Name.Name != "ForAttempt" {
			if _, isStruct := spec.Type.(*ast.StructType); isStruct {
				events = append(events, spec.Name.Name)
			}
		}
	}
	for _, name := range events {
		field, found := reflect.TypeFor[storedEvent]().FieldByName(name)
		if !found {
			t.Errorf("storedEvent has no field for machine.%s", name)
			continue
		}
		event := reflect.Zero(field.Type.Elem()).Interface().(machine.Event)
		var stored storedEvent
		err := json.Unmarshal([]byte(asJSON(storeEvent(event))), &stored)
		if err != nil || !reflect.DeepEqual(stored.load(), event) {
			t.Errorf("machine.%s comes back as %#v, %v", name, stored.load(), err)
		}
	}
	if len(events) != reflect.TypeFor[storedEvent]().NumField() {
		t.Errorf("the machine's events are %v", events)
	}
}

func TestRegistersKeepOnlyTheirEquality(t *testing.T) {
	thread := stacks.Thread{Samples: [][]uint64{{0xdead, 0, 0xbeef}, {0xbeef}, {}}, Frames: []stacks.Frame{{Locals: 7}}}
	file := throughDisk(t, fileOf(lookAtProcesses(stacks.Process{Threads: []stacks.Thread{thread}})))
	got := inputsOf(file)[0].Look.Expand().Nodes[0].Sample.Processes[0].Threads[0]
	if text := fmt.Sprint(got.Frames[0].Locals, got.Samples); text != "1 [[2 0 3] [3] []]" {
		t.Errorf("the locals and the registers are %s", text)
	}
}

func TestSecretsAreRedactedInEveryPart(t *testing.T) {
	const token = "invented-token-0815"
	secret.ForThisProcess().Learn(token)
	look := lookAtProcesses(stacks.Process{
		Uncaught: token,
		Handling: token,
		Usage:    stacks.Usage{Files: []stacks.OpenFile{{Path: token}}},
		Threads:  []stacks.Thread{{Call: &stacks.Call{Path: token}, Frames: []stacks.Frame{{File: token}}}},
	})
	look.Nodes[0].Sample.Errors = []diagnose.ErrorLine{{Text: token}}
	look.Nodes[0].Sample.PythonStates = map[int]diagnose.PythonState{1: {Error: token}}
	look.Nodes[0].Work.Reason = token
	text := asJSON(fileOf(look))
	if strings.Contains(text, token) || strings.Count(text, secret.Marker) != 8 {
		t.Errorf("the file is %s", text)
	}
}

// rankAt returns a rank with 30 threads of 40 frames, of which only the main thread changes.
func rankAt(rank, second int) stacks.Process {
	p := stacks.Process{PID: 100 + rank, Rank: rank}
	for id := range 30 {
		thread := stacks.Thread{ID: 100*rank + id}
		for line := range 40 {
			thread.Frames = append(thread.Frames, stacks.Frame{Function: "wait", File: "/usr/lib/x.py", Line: line})
		}
		p.Threads = append(p.Threads, thread)
	}
	p.Threads[0].Runnable = time.Duration(second) * time.Second
	return p
}

func TestAStallOfEightRanksIsKeptWhole(t *testing.T) {
	const looks = 100 // The default timeout takes fewer.
	recording := recordLooks(looks, func(second int) diagnose.Look {
		var ranks []stacks.Process
		for rank := range 8 {
			ranks = append(ranks, rankAt(rank, second))
		}
		return lookAtProcesses(ranks...)
	})
	file := throughDisk(t, recording.File(Outcome{}))
	inputs := inputsOf(file)
	if len(file.Segments) != 1 || len(inputs) != 10*looks || len(file.Tables.Stacks) != 1 || recording.bytes > 1<<20 {
		t.Errorf("%d bytes hold %d segments and %d inputs", recording.bytes, len(file.Segments), len(inputs))
	}
	for i, input := range inputs {
		if input.At != time.Duration(i)*100*time.Millisecond {
			t.Fatalf("input %d is at %v", i, input.At)
		}
	}
}

func TestALongQuietPeriodLosesItsMiddle(t *testing.T) {
	const looks = 400
	recording := recordLooks(looks, func(second int) diagnose.Look {
		return lookAtProcesses(stacks.Process{PID: second, Uncaught: strings.Repeat(".", 64<<10)})
	})
	if recording.bytes > maxRecordingBytes+2*chunkBytes {
		t.Errorf("the recording has %d bytes", recording.bytes)
	}
	file := recording.File(Outcome{})
	inputs := inputsOf(file)
	last := inputs[len(inputs)-1].At
	if len(file.Segments) != 2 || inputs[0].At != 0 || last != looks*time.Second-100*time.Millisecond {
		t.Fatalf("%d segments go from %v to %v", len(file.Segments), inputs[0].At, last)
	}
	afterGap := file.Segments[1]
	if gap := afterGap.Inputs[0].At - afterGap.State.LastEventAt; gap != 100*time.Millisecond {
		t.Errorf("the state after the gap is %v older than the next input", gap)
	}
}

func TestTheLastLookOutlastsAFloodOfProgress(t *testing.T) {
	recorder := NewRecorder(runningMachine(), Run{})
	flood := func() {
		for range 2 * maxRecordingBytes / inputBytes {
			recorder.Handle(Input{Event: machine.Progressed{}})
		}
	}
	recorder.Handle(Input{Event: machine.Notified{}})
	flood()
	recorder.Handle(Input{Event: machine.Looked{}, Look: NewCompactor().Compact(lookAtProcesses(), false)})
	flood()
	recording := recorder.Take()
	if recording.bytes > maxRecordingBytes+2*chunkBytes || !slices.Contains(recording.chunks, recording.lastLookChunk) {
		t.Errorf("the recording has %d bytes in %d chunks", recording.bytes, len(recording.chunks))
	}
}

func TestAJobThatAdvancesIsNotRecorded(t *testing.T) {
	recorder := NewRecorder(runningMachine(), Run{})
	for _, event := range []machine.Event{machine.Ticked{}, machine.Progressed{}, machine.PhaseChanged{}} {
		recorder.Handle(Input{Event: event})
	}
	if recording := recorder.Take(); recording != nil {
		t.Errorf("the recording has %d bytes", recording.bytes)
	}
}

func gzipped(text string) []byte {
	var data bytes.Buffer
	compressor := gzip.NewWriter(&data)
	_, _ = compressor.Write([]byte(text))
	_ = compressor.Close()
	return data.Bytes()
}

func TestBadFilesGetAClearError(t *testing.T) {
	good := asJSON(fileOf(lookAtProcesses(rankAt(0, 0))))
	changed := func(old, replacement string) []byte {
		if !strings.Contains(good, old) {
			t.Fatalf("the file has no %s", old)
		}
		return gzipped(strings.Replace(good, old, replacement, 1))
	}
	whole := gzipped(good)
	for _, c := range []struct {
		data []byte
		want string
	}{
		{nil, "empty"},
		{[]byte(good), "not compressed"},
		{whole[:len(whole)/2], "cut short"},
		{gzipped(`{"loss": 1}`), "not an evidence file"},
		{gzipped(`{"evidence_format": 2, "segments": "other"}`), "needs a newer stepwatch"},
		{gzipped(`{"evidence_format": 1}`), "no inputs"},
		{changed(`"looked"`, `"gazed"`), "no event that this version knows"},
		{changed(`"processes":[[0]]`, `"processes":[[1]]`), "does not hold"},
		{changed(`"processes":[[0]]`, `"processes":[]`), "each node"},
		{changed(`"threads":[0,`, `"threads":[-1,`), "does not hold"},
		{changed(`"stack":0`, `"stack":1`), "does not hold"},
		{changed(`"stacks":[[0,`, `"stacks":[[40,`), "does not hold"},
	} {
		if _, err := Decode(bytes.NewReader(c.data)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
