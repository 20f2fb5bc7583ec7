package report

import (
	"fmt"
	"strings"
	"time"

	"stepwatch/record"
)

// These sizes are in the units of the SVG viewBoxes in pages/section.html.
const (
	chartWidth  = 1000
	chartHeight = 100
	// peakHeight is the height of the highest step rate, which leaves room for the outline.
	peakHeight = 95
	// minBarWidth keeps a short period visible.
	minBarWidth = 1
	// minRateWidth is the least width over which a step rate is taken. A run logs its first steps so often that their
	// noise would otherwise set the scale.
	minRateWidth = 2
)

// chart holds the shapes of the HTML page's timeline and step rate graph.
type chart struct {
	// Bars has one bar for each period of the timeline.
	Bars []bar
	// RatePolygons has the SVG points of one polygon for each attempt with a known step rate.
	RatePolygons []string
	// Slowdowns has one bar for each slowdown, which lies over the step rate.
	Slowdowns []bar
	// PeakRate is the highest step rate of the run.
	PeakRate string
}

// bar draws one period.
type bar struct {
	// Kind is empty for a slowdown.
	Kind periodKind
	// Title is shown when the pointer rests on the bar.
	Title string
	X     float64
	Width float64
}

// rateSegment is the step rate between two recorded steps.
type rateSegment struct {
	left           float64
	right          float64
	stepsPerSecond float64
}

func newChart(run *record.Run) chart {
	seconds := recordedSeconds(run)
	xOf := func(t time.Time) float64 { return chartWidth * t.Sub(run.Started).Seconds() / seconds }
	newBar := func(kind periodKind, title string, from, to time.Time) bar {
		return bar{Kind: kind, Title: title, X: xOf(from), Width: max(xOf(to)-xOf(from), minBarWidth)}
	}

	var result chart
	for _, period := range timeline(run) {
		title := fmt.Sprintf("attempt %d: %s, %s", period.attempt, period.kind, Duration(period.length()))
		result.Bars = append(result.Bars, newBar(period.kind, title, period.from, period.to))
	}
	for _, attempt := range run.Attempts {
		for _, slowdown := range attempt.Slowdowns {
			title := "slowdown " + describeSlowdown(run, attempt, slowdown)
			end := slowdownEnd(run, attempt, slowdown)
			result.Slowdowns = append(result.Slowdowns, newBar("", title, slowdown.Started, end))
		}
	}

	var segmentsByAttempt [][]rateSegment
	peak := 0.0
	for _, attempt := range run.Attempts {
		segments := rateSegments(attempt.Steps, xOf)
		segmentsByAttempt = append(segmentsByAttempt, segments)
		for _, segment := range segments {
			peak = max(peak, segment.stepsPerSecond)
		}
	}
	for _, segments := range segmentsByAttempt {
		if len(segments) > 0 && peak > 0 {
			result.RatePolygons = append(result.RatePolygons, ratePolygon(segments, peak))
		}
	}
	result.PeakRate = formatRate(peak)
	return result
}

// rateSegments returns the rate from mark to mark, except where the step number has gone back. It passes over the
// marks that lie too close together to be told apart.
func rateSegments(marks []record.StepAt, xOf func(time.Time) float64) []rateSegment {
	var segments []rateSegment
	start := 0
	for i := 1; i < len(marks); i++ {
		from := marks[start]
		to := marks[i]
		isWideEnough := xOf(to.Time)-xOf(from.Time) >= minRateWidth
		switch seconds := to.Time.Sub(from.Time).Seconds(); {
		case to.Step < marks[i-1].Step:
			start = i
		case seconds > 0 && (isWideEnough || i == len(marks)-1):
			rate := float64(to.Step-from.Step) / seconds
			segments = append(segments, rateSegment{left: xOf(from.Time), right: xOf(to.Time), stepsPerSecond: rate})
			start = i
		}
	}
	return segments
}

// ratePolygon returns the outline of the area under some segments. In SVG, y grows downwards.
func ratePolygon(segments []rateSegment, peak float64) string {
	points := []string{fmt.Sprintf("%.1f,%d", segments[0].left, chartHeight)}
	for _, segment := range segments {
		y := chartHeight - peakHeight*segment.stepsPerSecond/peak
		points = append(points, fmt.Sprintf("%.1f,%.1f %.1f,%.1f", segment.left, y, segment.right, y))
	}
	points = append(points, fmt.Sprintf("%.1f,%d", segments[len(segments)-1].right, chartHeight))
	return strings.Join(points, " ")
}
