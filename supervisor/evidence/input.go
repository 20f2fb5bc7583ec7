package evidence

import (
	"errors"
	"iter"
	"reflect"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/machine"
)

// Input is one event that the machine was given, with the facts from which the event was worked out.
type Input struct {
	// At is the time since the run began.
	At    time.Duration
	Event machine.Event
	// Look comes with a Looked event.
	Look *Look
	// Ending and Survivors come with a ProcessesGone event.
	Ending    *diagnose.Ending
	Survivors []stacks.Process
	// Health comes with a Probed event, and with a Checked event that has found a fault.
	Health *host.Report
	// Killed means that the machine answered this event by ending the attempt. The inputs that follow show the
	// results of that kill, and not what the job would have done by itself.
	Killed bool
}

// storedInput is an Input in a file. One storedInput stands for many ticks in a row.
type storedInput struct {
	At    time.Duration `json:"at"`
	Event storedEvent   `json:"event"`
	// MoreTicks has the time from each of those ticks to the next.
	MoreTicks []time.Duration  `json:"more_ticks,omitempty"`
	Look      *storedLook      `json:"look,omitempty"`
	Ending    *diagnose.Ending `json:"ending,omitempty"`
	Survivors []stacks.Process `json:"survivors,omitempty"`
	Health    *host.Report     `json:"health,omitempty"`
	Killed    bool             `json:"killed,omitempty"`
}

// storedEvent has a field for each type of machine.Event, of which exactly one is set.
type storedEvent struct {
	Ticked            *machine.Ticked            `json:"ticked,omitempty"`
	Checked           *machine.Checked           `json:"checked,omitempty"`
	LaunchFailed      *machine.LaunchFailed      `json:"launch_failed,omitempty"`
	Progressed        *machine.Progressed        `json:"progressed,omitempty"`
	PhaseChanged      *machine.PhaseChanged      `json:"phase_changed,omitempty"`
	VisibilityChanged *machine.VisibilityChanged `json:"visibility_changed,omitempty"`
	Looked            *machine.Looked            `json:"looked,omitempty"`
	Faulted           *machine.Faulted           `json:"faulted,omitempty"`
	Exited            *machine.Exited            `json:"exited,omitempty"`
	ProcessesGone     *machine.ProcessesGone     `json:"processes_gone,omitempty"`
	Probed            *machine.Probed            `json:"probed,omitempty"`
	CordonReserved    *machine.CordonReserved    `json:"cordon_reserved,omitempty"`
	Cancelled         *machine.Cancelled         `json:"cancelled,omitempty"`
	Notified          *machine.Notified          `json:"notified,omitempty"`
	SensingFailed     *machine.SensingFailed     `json:"sensing_failed,omitempty"`
	RestartRequested  *machine.RestartRequested  `json:"restart_requested,omitempty"`

	SavingChanged    *machine.SavingChanged    `json:"saving_changed,omitempty"`
	TimeLimitNear    *machine.TimeLimitNear    `json:"time_limit_near,omitempty"`
	SaveRequestEnded *machine.SaveRequestEnded `json:"save_request_ended,omitempty"`
	TimeIsUp         *machine.TimeIsUp         `json:"time_is_up,omitempty"`
}

// storeEvent sets the field that has the event's type.
func storeEvent(event machine.Event) storedEvent {
	var stored storedEvent
	value := reflect.ValueOf(event)
	for _, field := range reflect.ValueOf(&stored).Elem().Fields() {
		if field.Type().Elem() == value.Type() {
			field.Set(reflect.New(value.Type()))
			field.Elem().Set(value)
		}
	}
	return stored
}

// load returns the event in the field that is set, or nil if no field is.
func (s storedEvent) load() machine.Event {
	for _, field := range reflect.ValueOf(s).Fields() {
		if !field.IsNil() {
			return field.Elem().Interface().(machine.Event)
		}
	}
	return nil
}

func (s storedInput) validate(t *tables) error {
	switch {
	case s.Event.load() == nil:
		return errors.New("an input has no event that this version knows")
	case s.Ending != nil && len(s.Ending.Nodes) == 0:
		return errors.New("the end of an attempt lists no node")
	case s.Look != nil:
		return s.Look.validate(t)
	}
	return nil
}

// Segment is a stretch of a file's inputs without a gap. A file has a second segment only if the middle of its
// quiet period was dropped, to keep the recording within its bound.
type Segment struct {
	// State is the machine's state before the first of the Inputs.
	State  machine.State
	Inputs iter.Seq[Input]
}

// LoadSegments returns all that the machine was given, in order.
func (f *File) LoadSegments() []Segment {
	var segments []Segment
	for _, stored := range f.Segments {
		segments = append(segments, Segment{State: stored.State, Inputs: f.loadInputs(stored.Inputs)})
	}
	return segments
}

func (f *File) loadInputs(inputs []storedInput) iter.Seq[Input] {
	return func(yield func(Input) bool) {
		for _, stored := range inputs {
			input := Input{
				At:        stored.At,
				Event:     stored.Event.load(),
				Ending:    stored.Ending,
				Survivors: stored.Survivors,
				Health:    stored.Health,
				Killed:    stored.Killed,
			}
			if stored.Look != nil {
				input.Look = stored.Look.load(&f.Tables)
			}
			if !yield(input) {
				return
			}
			for _, gap := range stored.MoreTicks {
				input = Input{At: input.At + gap, Event: machine.Ticked{}}
				if !yield(input) {
					return
				}
			}
		}
	}
}
