package report

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"stepwatch/record"
)

// span is a stretch of a run.
type span struct {
	Kind     string // start, train, hang or restart
	Attempt  int
	from, to time.Time
}

func (s span) Duration() string { return Duration(s.to.Sub(s.from)) }

// end is the time up to which the record goes.
func end(r *record.Run) time.Time {
	last := cmp.Or(r.Ended, r.Started)
	for _, a := range r.Attempts {
		for _, t := range []time.Time{a.Started, a.FirstStep, a.LastStepAt, a.Ended} {
			if t.After(last) {
				last = t
			}
		}
	}
	return last
}

// spans divides a run. Only the start of the first attempt is none of a failure's doing.
func spans(r *record.Run) (all []span) {
	failed := map[int]record.Incident{}
	for _, i := range r.Incidents {
		if i.Action != record.ActionNone {
			failed[i.Attempt] = i
		}
	}
	for n, a := range r.Attempts {
		add := func(kind string, from, to time.Time) {
			if to.After(from) {
				all = append(all, span{kind, a.Number, from, to})
			}
		}
		over := cmp.Or(a.Ended, end(r))
		healthy := over
		if i, ok := failed[a.Number]; ok {
			healthy = cmp.Or(a.LastStepAt, a.Started)
			if i.QuietSeconds > 0 && !a.FirstStep.IsZero() { // an evaluation after the last step was no loss
				healthy = i.Time.Add(-time.Duration(i.QuietSeconds * float64(time.Second)))
			}
		}
		stepping := cmp.Or(a.FirstStep, healthy)
		if healthy.Before(stepping) {
			healthy = stepping
		}
		if n == 0 || a.FirstStep.IsZero() && healthy.Equal(over) {
			add("start", a.Started, stepping)
		} else {
			add("restart", a.Started, stepping)
		}
		add("train", stepping, healthy)
		add("hang", healthy, over)
		if n+1 < len(r.Attempts) {
			add("restart", over, r.Attempts[n+1].Started)
		}
	}
	return all
}

// lost tells how much of a run went to hangs and restarts.
func lost(r *record.Run) string {
	var sum time.Duration
	for _, s := range spans(r) {
		if s.Kind == "hang" || s.Kind == "restart" {
			sum += s.to.Sub(s.from)
		}
	}
	return fmt.Sprintf("%s (%.0f%%)", Duration(sum), 100*sum.Seconds()/max(end(r).Sub(r.Started).Seconds(), 1e-9))
}

// chart places a run on a canvas of 1000 by 100.
type chart struct {
	Bars []bar
	// Lines has the points of each attempt's rate, and Peak is the rate at the top.
	Lines []string
	Peak  string
}

type bar struct {
	span
	X, Width float64
}

func chartOf(r *record.Run) (c chart) {
	length := max(end(r).Sub(r.Started).Seconds(), 1e-9)
	x := func(t time.Time) float64 { return 1000 * t.Sub(r.Started).Seconds() / length }
	for _, s := range spans(r) {
		c.Bars = append(c.Bars, bar{s, x(s.from), max(x(s.to)-x(s.from), 1)})
	}
	rates, peak := make([][][3]float64, len(r.Attempts)), 0.0
	for n, a := range r.Attempts {
		for i := 1; i < len(a.Steps); i++ {
			from, to := a.Steps[i-1], a.Steps[i]
			if took := to.Time.Sub(from.Time).Seconds(); took > 0 && to.Step >= from.Step {
				rate := float64(to.Step-from.Step) / took
				rates[n], peak = append(rates[n], [3]float64{x(from.Time), x(to.Time), rate}), max(peak, rate)
			}
		}
	}
	for _, stretches := range rates {
		if len(stretches) == 0 || peak == 0 {
			continue
		}
		points := []string{fmt.Sprintf("%.1f,100", stretches[0][0])}
		for _, s := range stretches {
			y := 100 - 95*s[2]/peak
			points = append(points, fmt.Sprintf("%.1f,%.1f %.1f,%.1f", s[0], y, s[1], y))
		}
		c.Lines = append(c.Lines, strings.Join(points, " ")+fmt.Sprintf(" %.1f,100", stretches[len(stretches)-1][1]))
	}
	c.Peak = rateText(peak)
	return c
}
