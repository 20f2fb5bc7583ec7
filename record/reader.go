package record

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/secret"
)

// maxLine is above the longest command line that Linux accepts, escaped.
const maxLine = 64 << 20

// Read opens a run by its folder or its log, or the latest run if name is empty. A damaged line or
// incident costs only itself.
func Read(name string) (*Run, error) {
	path, err := locate(name)
	if err != nil {
		return nil, err
	}
	log, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the run: %w", err)
	}
	defer log.Close()

	run := &Run{Dir: filepath.Dir(path), Attempts: []Attempt{}, Incidents: []Incident{}, Notices: []Event{}}
	damage := &redactionRepairer{path: path}
	lines := bufio.NewScanner(log)
	lines.Buffer(nil, maxLine)
	for n := 1; lines.Scan(); n++ {
		var event Event
		line := bytes.TrimSpace(withoutBOM(lines.Bytes()))
		if damage.decode(line, &event) == nil && event.Kind != "" {
			run.apply(event)
		} else if len(line) > 0 {
			run.Damage = append(run.Damage, fmt.Sprintf("line %d of %s is not an event", n, eventsFile))
		}
	}
	switch {
	case lines.Err() != nil:
		return nil, fmt.Errorf("cannot read %s: %w", path, lines.Err())
	case run.Format > Format:
		return nil, fmt.Errorf("cannot read %s: it has format %d, which needs a newer stepwatch", path, run.Format)
	case run.Format == 0 && len(run.Attempts) == 0:
		return nil, fmt.Errorf("cannot read %s: it is not the log of a stepwatch run", path)
	}
	run.Format = Format
	run.readIncidents(damage)
	if damage.source != "" {
		run.Damage = append(run.Damage, "redaction had overwritten a part of the times; that part is estimated from "+damage.source)
	}
	// The first release left the secrets of the command line in its records, and reports get passed around.
	var redactor secret.Redactor
	redactor.LearnCommand(run.Command)
	return redactedBy(&redactor, run), nil
}

func withoutBOM(data []byte) []byte { return bytes.TrimPrefix(data, []byte("\ufeff")) }

func (r *Run) apply(e Event) {
	attempt := &Attempt{} // of an event whose attempt's start was lost
	if last := len(r.Attempts) - 1; last >= 0 && r.Attempts[last].Number == e.Attempt {
		attempt = &r.Attempts[last]
	}
	switch e.Kind {
	case RunStarted:
		r.Format, r.Command, r.Host, r.PID, r.Started = e.Format, e.Command, e.Host, e.PID, e.Time
		r.Machine, r.Birth = e.Machine, e.Birth
	case AttemptStarted:
		r.Attempts = append(r.Attempts, Attempt{Number: e.Attempt, PID: e.PID, Started: e.Time, Control: e.Control})
	case FirstStep, Progressed:
		if attempt.FirstStep = cmp.Or(attempt.FirstStep, e.Time); e.Step != nil {
			attempt.Steps, attempt.LastStep, attempt.LastStepAt = append(attempt.Steps, Mark{e.Time, *e.Step}), e.Step, e.Time
		}
	case AttemptEnded:
		attempt.Ended, attempt.LastStep, attempt.ExitCode = e.Time, e.Step, e.ExitCode
	case RunEnded:
		r.Ended, r.ExitCode = e.Time, e.ExitCode
	case Warned, Signalled, Stalled:
		r.Notices = append(r.Notices, e)
	case Decided:
	}
}

func (r *Run) readIncidents(damage *redactionRepairer) {
	entries, _ := os.ReadDir(filepath.Join(r.Dir, incidentsDir))
	number := func(entry os.DirEntry) int { n, _ := strconv.Atoi(entry.Name()); return n }
	slices.SortStableFunc(entries, func(a, b os.DirEntry) int { return number(a) - number(b) })
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		var incident Incident
		data, err := os.ReadFile(filepath.Join(r.Dir, incidentsDir, entry.Name(), incidentFile))
		if err == nil {
			err = damage.decode(withoutBOM(data), &incident)
		}
		if err != nil {
			r.Damage = append(r.Damage, fmt.Sprintf("incident %s: %v", entry.Name(), err))
			continue
		}
		r.Incidents = append(r.Incidents, incident)
	}
	r.Notices = slices.DeleteFunc(r.Notices, func(e Event) bool {
		return e.Kind == Stalled && slices.ContainsFunc(r.Incidents, func(i Incident) bool { return i.Attempt == e.Attempt })
	})
}
