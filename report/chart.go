package report

import (
	"fmt"
	"strings"
	"time"

	"stepwatch/record"
)

// These sizes are in the units of the SVG viewBoxes in page.html.
const (
	chartWidth  = 1000
	chartHeight = 100
	// peakHeight is the height of the highest step rate, which leaves room for the outline.
	peakHeight = 95
	// minBarWidth keeps a short period visible.
	minBarWidth = 1
)

// chart holds the shapes of the HTML page's timeline and step rate graph.
type chart struct {
	// Bars has one bar for each period of the timeline.
	Bars []bar
	// RatePolygons has the SVG points of one polygon for each attempt with a known step rate.
	RatePolygons []string
	// PeakRate is the highest step rate of the run.
	PeakRate string
}

// bar draws one period.
type bar struct {
	Kind     periodKind
	Attempt  int
	Duration string
	X        float64
	Width    float64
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

	var result chart
	for _, period := range timeline(run) {
		result.Bars = append(result.Bars, bar{
			Kind:     period.kind,
			Attempt:  period.attempt,
			Duration: Duration(period.length()),
			X:        xOf(period.from),
			Width:    max(xOf(period.to)-xOf(period.from), minBarWidth),
		})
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

// rateSegments returns the rate between each two neighbouring marks, except where the step number has gone back.
func rateSegments(marks []record.StepAt, xOf func(time.Time) float64) []rateSegment {
	var segments []rateSegment
	for i := 1; i < len(marks); i++ {
		from := marks[i-1]
		to := marks[i]
		if seconds := to.Time.Sub(from.Time).Seconds(); seconds > 0 && to.Step >= from.Step {
			rate := float64(to.Step-from.Step) / seconds
			segments = append(segments, rateSegment{left: xOf(from.Time), right: xOf(to.Time), stepsPerSecond: rate})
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
