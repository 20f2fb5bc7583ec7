package record

import "time"

// Slowdown is a period in which the steps came at less than half the rate that the run had held.
type Slowdown struct {
	Started time.Time `json:"started"`
	// Ended is missing if the slowdown lasted to the end of its attempt, or still lasts.
	Ended time.Time `json:"ended,omitzero"`
	// Rate and UsualRate are in steps per second.
	Rate      float64 `json:"rate"`
	UsualRate float64 `json:"usual_rate"`
	// Rank and Node say where the extra time goes. They are missing if no single rank stands out.
	Rank *int   `json:"rank,omitempty"`
	Node string `json:"node,omitempty"`
	// Summary is a sentence with both rates, and with the line to which the extra time goes.
	Summary string `json:"summary"`
}

// applySlowdown adds what a SlowedDown or a SpedUp event says.
func (a *Attempt) applySlowdown(e Event) {
	last := len(a.Slowdowns) - 1
	switch {
	case e.Kind == SlowedDown && e.Slowdown != nil:
		a.Slowdowns = append(a.Slowdowns, *e.Slowdown)
	case e.Kind == SpedUp && last >= 0:
		a.Slowdowns[last].Ended = e.Time
	}
}
