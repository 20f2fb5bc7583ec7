package doctor

import (
	"bufio"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	maxLastLines = 8
	maxWarnings  = 5
	// maxLineBytes is where a long line is broken.
	maxLineBytes = 4096
	// drainTimeout is how long output is still read after the run. A process that is out of reach may hold the pipe.
	drainTimeout = time.Second
)

// trialOutput sorts the lines that a trial prints. It is safe for concurrent use.
type trialOutput struct {
	pipe *os.File
	// drained is closed when the last line has been read.
	drained chan struct{}

	// mu guards the fields below.
	mu       sync.Mutex
	reports  []taskReport
	warnings []string
	last     []string
	// inIncident means that the lines belong to stepwatch's account of the job's failure, which doctor leaves out.
	inIncident bool
}

func readTrialOutput(pipe *os.File) *trialOutput {
	o := &trialOutput{pipe: pipe, drained: make(chan struct{})}
	go func() {
		defer close(o.drained)
		reader := bufio.NewReaderSize(pipe, maxLineBytes)
		for {
			line, _, err := reader.ReadLine()
			if err != nil {
				return
			}
			o.add(string(line))
		}
	}()
	return o
}

func (o *trialOutput) add(line string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if report, found := parseReport(line); found {
		o.reports = append(o.reports, report)
		return
	}
	line = line[strings.LastIndexByte(line, '\r')+1:] // Only the last state of a progress bar is of interest.
	_, message, isOurs := strings.Cut(line, "stepwatch: ")
	_, warning, isWarning := strings.Cut(message, "warning: ")
	o.inIncident = o.inIncident || isOurs && strings.HasSuffix(message, "(attempt 1)")
	switch {
	case isWarning:
		if len(o.warnings) < maxWarnings && !slices.Contains(o.warnings, warning) {
			o.warnings = append(o.warnings, warning)
		}
	case !o.inIncident && strings.TrimSpace(line) != "":
		o.last = append(o.last, line)
		o.last = o.last[max(len(o.last)-maxLastLines, 0):]
	}
}

func (o *trialOutput) taskReports() []taskReport {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.reports)
}

func (o *trialOutput) warningLines() []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.warnings)
}

func (o *trialOutput) lastLines() []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.last)
}

func (o *trialOutput) close() {
	select {
	case <-o.drained:
	case <-time.After(drainTimeout):
	}
	o.pipe.Close()
}
