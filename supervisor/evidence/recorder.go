package evidence

import (
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
)

const (
	// maxRecordingBytes bounds the memory of a recording. Beyond it, inputs from the middle of the quiet period are
	// dropped, one chunk at a time. The first chunk, the last one and the one with the last look are always kept.
	maxRecordingBytes = 8 << 20
	chunkBytes        = 512 << 10
	// inputBytes estimates the memory of an input without facts, and tickBytes that of each further tick in a row.
	inputBytes = 200
	tickBytes  = 8
)

// Run describes the run to which a recording belongs.
type Run struct {
	// Version, Host, Started, Config and UserRules are as in File.
	Version   string
	Host      string
	Started   time.Time
	Config    machine.Config
	UserRules []diagnose.UserRule
}

// Recorder stands between the event loop and the machine, and keeps the machine's inputs. A recording begins with the
// first event that is not routine, such as the answer to a look or the job's exit, and lasts until Take. While all
// ranks make progress, nothing is kept: the machine's state sums that time up.
type Recorder struct {
	run     Run
	machine *machine.Machine
	// recording is nil while nothing is being kept.
	recording *Recording
}

// Recording is the inputs of one quiet period, or of the end of an attempt.
type Recording struct {
	run    Run
	chunks []*chunk
	// bytes is the sum over the chunks.
	bytes int
	// lastLookChunk is the chunk that holds the last look.
	lastLookChunk *chunk
	// looks counts the looks, and lastAt is the time of the last input.
	looks  int
	lastAt time.Duration
}

// chunk is the unit in which inputs are dropped. It has the machine's state, so that a replay can begin at any chunk.
type chunk struct {
	state  machine.State
	inputs []keptInput
	bytes  int
	// afterGap means that the chunk before this one was dropped.
	afterGap bool
}

// keptInput is an Input with the ticks that have followed it, if it is a tick itself.
type keptInput struct {
	input     Input
	moreTicks []time.Duration
}

// NewRecorder returns a recorder for a machine. All events must reach that machine through Handle.
func NewRecorder(m *machine.Machine, run Run) *Recorder { return &Recorder{run: run, machine: m} }

// Handle gives an input's event to the machine, and returns the machine's effects.
func (r *Recorder) Handle(input Input) []machine.Effect {
	if r.recording == nil && !isRoutine(input.Event) {
		r.recording = &Recording{run: r.run}
	}
	if r.recording == nil {
		return r.machine.Handle(input.At, input.Event)
	}
	r.recording.makeRoom(r.machine)
	effects := r.machine.Handle(input.At, input.Event)
	input.Killed = slices.ContainsFunc(effects, endsAttempt)
	r.recording.add(input)
	return effects
}

// isRoutine reports whether an event comes all the time in a healthy job, and so begins no recording.
func isRoutine(event machine.Event) bool {
	switch event.(type) {
	case machine.Ticked, machine.Progressed, machine.PhaseChanged, machine.VisibilityChanged:
		return true
	}
	return false
}

// endsAttempt reports whether an effect kills the command, and not only the processes that the command has left.
func endsAttempt(effect machine.Effect) bool {
	kill, isKill := effect.(machine.Kill)
	return isKill && !kill.Leftovers
}

// Take ends the recording and returns it. The result is nil if nothing was being recorded.
func (r *Recorder) Take() *Recording {
	recording := r.recording
	r.recording = nil
	return recording
}

// makeRoom begins a new chunk if the last one is full, and drops old chunks if the recording is too large.
func (r *Recording) makeRoom(m *machine.Machine) {
	if len(r.chunks) > 0 && r.chunks[len(r.chunks)-1].bytes < chunkBytes {
		return
	}
	r.chunks = append(r.chunks, &chunk{state: m.State()})
	for i := 1; r.bytes > maxRecordingBytes && i < len(r.chunks)-1; {
		if r.chunks[i] == r.lastLookChunk {
			i++
			continue
		}
		r.bytes -= r.chunks[i].bytes
		r.chunks[i+1].afterGap = true
		r.chunks = slices.Delete(r.chunks, i, i+1)
	}
}

func (r *Recording) add(input Input) {
	last := r.chunks[len(r.chunks)-1]
	size := inputBytes
	previous := len(last.inputs) - 1
	if previous >= 0 && isPlainTick(input) && isPlainTick(last.inputs[previous].input) {
		last.inputs[previous].moreTicks = append(last.inputs[previous].moreTicks, input.At-r.lastAt)
		size = tickBytes
	} else {
		last.inputs = append(last.inputs, keptInput{input: input})
	}
	if input.Look != nil {
		size += input.Look.addedBytes
		r.lastLookChunk = last
		r.looks++
	}
	last.bytes += size
	r.bytes += size
	r.lastAt = input.At
}

func isPlainTick(input Input) bool {
	return input.Event == machine.Event(machine.Ticked{}) && !input.Killed
}

// Looks counts the looks of the recording.
func (r *Recording) Looks() int { return r.looks }

// Duration is the time from the recording's first input to its last.
func (r *Recording) Duration() time.Duration { return r.lastAt - r.chunks[0].inputs[0].input.At }

// File returns the stored form of the recording, without the job's secrets. That takes a while, so call it off the
// event loop.
func (r *Recording) File(outcome Outcome) *File {
	file := &File{
		Format:    Format,
		Version:   r.run.Version,
		Host:      r.run.Host,
		Started:   r.run.Started,
		Config:    r.run.Config,
		UserRules: r.run.UserRules,
		Outcome:   outcome,
	}
	writer := newTableWriter()
	for i, c := range r.chunks {
		if i == 0 || c.afterGap {
			file.Segments = append(file.Segments, storedSegment{State: c.state})
		}
		segment := &file.Segments[len(file.Segments)-1]
		for _, kept := range c.inputs {
			segment.Inputs = append(segment.Inputs, kept.store(writer))
		}
	}
	file.Tables = writer.tables
	return record.Redacted(file)
}

func (k keptInput) store(writer *tableWriter) storedInput {
	stored := storedInput{
		At:        k.input.At,
		Event:     storeEvent(k.input.Event),
		MoreTicks: k.moreTicks,
		Ending:    k.input.Ending,
		Survivors: k.input.Survivors,
		Health:    k.input.Health,
		Killed:    k.input.Killed,
	}
	if k.input.Look != nil {
		stored.Look = writer.storeLook(k.input.Look)
	}
	return stored
}
