package record

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stepwatch/internal/secret"
)

// maxLineBytes is above the longest command line that Linux accepts, once that is escaped as JSON.
const maxLineBytes = 64 << 20

// Read opens a run by its folder or its log, or the latest run if name is empty. A damaged line or incident is
// listed in the run's Damage, and the rest is still read.
func Read(name string) (*Run, error) {
	path, err := findLog(name)
	if err != nil {
		return nil, err
	}
	run := &Run{Dir: filepath.Dir(path), Attempts: []Attempt{}, Incidents: []Incident{}, Notices: []Event{}}
	repairer := &redactionRepairer{path: path}
	err = run.readLog(path, repairer)
	switch {
	case err != nil:
		return nil, err
	case run.Format > Format:
		return nil, fmt.Errorf("cannot read %s: it has format %d, which needs a newer stepwatch", path, run.Format)
	case run.Format == 0 && len(run.Attempts) == 0:
		return nil, fmt.Errorf("cannot read %s: it is not the log of a stepwatch run", path)
	}
	run.Format = Format
	run.readIncidents(repairer)
	if repairer.source != "" {
		const damage = "redaction had overwritten a part of the times; that part is estimated from "
		run.Damage = append(run.Damage, damage+repairer.source)
	}
	// The first release left the secrets of the command line in its records, and reports get passed around.
	var redactor secret.Redactor
	redactor.LearnCommand(run.Command)
	return redactedBy(&redactor, run), nil
}

func (r *Run) readLog(path string, repairer *redactionRepairer) error {
	log, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("cannot read the run: %w", err)
	}
	defer log.Close()

	lines := bufio.NewScanner(transform.NewReader(log, textDecoder()))
	lines.Buffer(nil, maxLineBytes)
	for number := 1; lines.Scan(); number++ {
		var event Event
		line := bytes.TrimSpace(lines.Bytes())
		if repairer.decode(line, &event) == nil && event.Kind != "" {
			r.apply(event)
		} else if len(line) > 0 {
			r.Damage = append(r.Damage, fmt.Sprintf("line %d of %s is not an event", number, eventsFile))
		}
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("cannot read %s: %w", path, err)
	}
	return nil
}

func (r *Run) readIncidents(repairer *redactionRepairer) {
	for _, folder := range incidentFolders(r.Dir) {
		var incident Incident
		data, err := readText(filepath.Join(folder, incidentFile))
		if err == nil {
			err = repairer.decode(data, &incident)
		}
		if err != nil {
			r.Damage = append(r.Damage, fmt.Sprintf("incident %s: %v", filepath.Base(folder), err))
			continue
		}
		r.Incidents = append(r.Incidents, incident)
	}
	// A stall needs no notice if its incident tells of it.
	r.Notices = slices.DeleteFunc(r.Notices, func(e Event) bool {
		return e.Kind == Stalled && slices.ContainsFunc(r.Incidents, func(i Incident) bool {
			return i.Attempt == e.Attempt
		})
	})
}

// incidentFolder returns where an incident belongs. Incidents are numbered from 1.
func incidentFolder(runDir string, number int) string {
	return filepath.Join(runDir, incidentsDir, fmt.Sprintf("%04d", number))
}

// incidentFolders returns the paths of a run's incident folders, the earliest first.
func incidentFolders(runDir string) []string {
	entries, _ := os.ReadDir(filepath.Join(runDir, incidentsDir))
	number := func(entry os.DirEntry) int {
		n, _ := strconv.Atoi(entry.Name())
		return n
	}
	slices.SortStableFunc(entries, func(a, b os.DirEntry) int { return number(a) - number(b) })
	var folders []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") {
			folders = append(folders, filepath.Join(runDir, incidentsDir, entry.Name()))
		}
	}
	return folders
}

// textDecoder reads UTF-8, or whichever Unicode encoding an editor has marked the file with.
func textDecoder() transform.Transformer { return unicode.BOMOverride(transform.Nop) }

func readText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, _, err := transform.Bytes(textDecoder(), data)
	return text, err
}
