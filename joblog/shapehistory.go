package joblog

import (
	"math"
	"time"
)

// This file follows the lines of an unknown trainer, and finds the counter in them that rises.

// shapeHistory is what is remembered of the lines that have one shape.
type shapeHistory struct {
	last [maxCounters]counter
	// finest is the index of the finest counter that has risen. It counts only if rises is not 0.
	finest int
	// rises counts the lines in which a counter has risen.
	rises int64
	// countsFractions means that the lines have epochs such as 0.25. The step's number is then the count of the lines.
	countsFractions bool
	// burstAt is when the latest burst of these lines began. interval is the time from the burst before it, or from the
	// start of the job.
	burstAt  time.Time
	interval time.Duration
}

// readShape reads a line of an unknown trainer. If the line has a loss and no counter that moves, the counter may be in
// a line above it.
func (t *progressTracker) readShape(line Line) ProgressSign {
	s := shapeOf(line.Text)
	if sign := t.recordShape(s, line.Source); sign.Strength > Text {
		return sign
	}
	switch {
	case s.hasOnlyCounter():
		t.counterLine = s
		t.counterLineSource = line.Source
		t.linesBelowCounter = maxLinesBelowCounter
	case t.linesBelowCounter > 0 && line.Source == t.counterLineSource:
		t.linesBelowCounter--
		if s.hasLoss && !s.mentionsWaiting {
			t.linesBelowCounter = 0
			t.counterLine.hasLoss = true
			return t.recordShape(t.counterLine, line.Source)
		}
	}
	return ProgressSign{Strength: Text}
}

// recordShape returns progress if a counter has changed, and a counter of such lines has ever risen. One line alone
// proves nothing, since it may only state a setting, or the step of a checkpoint.
func (t *progressTracker) recordShape(s shape, source uint64) ProgressSign {
	sign := ProgressSign{Strength: s.strength()}
	if sign.Strength == Nothing {
		return ProgressSign{Strength: Text}
	}
	key := counterKey{source: source, shapeHash: s.names}
	if s.isEvaluation {
		key.counterName = "evaluation"
	}
	history := t.shapes[key]
	if history == nil {
		if len(t.shapes) >= maxRemembered {
			clear(t.shapes)
		}
		t.shapes[key] = &shapeHistory{last: s.counters, burstAt: t.now, interval: t.now.Sub(t.started)}
		return ProgressSign{Strength: Text}
	}
	if !history.advanceTo(s.counters) {
		return ProgressSign{Strength: Text}
	}

	if interval := t.now.Sub(history.burstAt); interval > burstLength {
		history.burstAt = t.now
		history.interval = interval
	}

	finest := s.counters[history.finest]
	sign.Step = int64(min(finest.value, maxStep))
	if finest.kind == epochWord && history.countsFractions {
		sign.Step = history.rises + 1
	}
	own := priorityOf(finest.kind, sign.Strength)
	if own < t.bestPriority {
		sign.Strength = OtherCounter
	} else if sign.Strength >= Bar {
		t.bestPriority = own
	}
	if history.interval > maxStepInterval {
		sign.Strength = min(sign.Strength, Bar)
	}
	return sign
}

// advanceTo takes the counters of the next line, and reports whether they show progress.
func (h *shapeHistory) advanceTo(counters [maxCounters]counter) bool {
	hasRisen := false
	for i, c := range counters {
		h.countsFractions = h.countsFractions || c.value != math.Trunc(c.value)
		if c.value <= h.last[i].value {
			continue
		}
		if h.rises == 0 && !hasRisen || c.kind > counters[h.finest].kind {
			h.finest = i
		}
		hasRisen = true
	}
	if hasRisen {
		h.rises++
	}
	hasChanged := counters != h.last
	h.last = counters
	return hasChanged && h.rises > 0
}

func priorityOf(kind wordKind, strength Strength) counterPriority {
	switch {
	case kind == epochWord:
		return countsEpochs
	case strength == Bar:
		return countsAnything
	case kind == stepWord:
		return countsSteps
	}
	return countsBatches
}
