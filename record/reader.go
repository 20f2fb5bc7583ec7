package record

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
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

// Read opens a run by its folder, its log or its Slurm job's id, or the latest run if name is empty. A damaged line
// or incident is listed in the run's Damage, and the rest is still read.
func Read(name string) (*Run, error) { return readNamed(name, complete) }

func readNamed(name string, detail Detail) (*Run, error) {
	log, err := findLog(name)
	if err != nil {
		return nil, err
	}
	return readRun(log, detail)
}

func readRun(log string, detail Detail) (*Run, error) {
	file, err := os.Open(log)
	if errors.Is(err, fs.ErrNotExist) {
		const remedy = `give a job id or a run directory, which "stepwatch runs" lists`
		return nil, fmt.Errorf("cannot read the run: %w; %s", err, remedy)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the run: %w", err)
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, fmt.Errorf("cannot read the run: %w", err)
	}

	run := newRun(log, info)
	repairer := &redactionRepairer{path: log}
	err = run.readLog(file, repairer)
	switch {
	case err != nil:
		return nil, fmt.Errorf("cannot read %s: %w", log, err)
	case run.Format > Format:
		return nil, fmt.Errorf("cannot read %s: it has format %d, which needs a newer stepwatch", log, run.Format)
	case run.Format == 0 && len(run.Attempts) == 0:
		return nil, fmt.Errorf("cannot read %s: it is not the log of a stepwatch run", log)
	}
	run.Format = Format
	run.readIncidents(detail, repairer)
	if repairer.source != "" {
		const damage = "redaction had overwritten a part of the times; that part is estimated from "
		run.Damage = append(run.Damage, damage+repairer.source)
	}
	if run.Slurm == nil {
		run.Slurm = jobOfFolder(run.Dir)
	}
	run.completeNodes()
	run.setStateAndLastSeen()
	// The first release left the secrets of the command line in its records, and reports get passed around.
	var redactor secret.Redactor
	redactor.LearnCommand(run.Command)
	return redactedBy(&redactor, run), nil
}

// newRun returns a run of which nothing has been read. Its lists are empty in JSON, and never null.
func newRun(log string, info fs.FileInfo) *Run {
	return &Run{
		Dir:       filepath.Dir(log),
		Log:       log,
		ShortPath: shortPath(log),
		Nodes:     []string{},
		Attempts:  []Attempt{},
		Incidents: []Incident{},
		Notices:   []Event{},
		logID:     idOf(info),
	}
}

func (r *Run) readLog(log io.Reader, repairer *redactionRepairer) error {
	lines := linesOf(log)
	for number := 1; lines.Scan(); number++ {
		line := bytes.TrimSpace(lines.Bytes())
		if event, isEvent := decodeEvent(line, repairer); isEvent {
			r.apply(event)
		} else if len(line) > 0 {
			r.Damage = append(r.Damage, fmt.Sprintf("line %d of %s is not an event", number, eventsFile))
		}
	}
	return lines.Err()
}

// firstEvent returns the first line of a log, or an empty event if that line cannot be read.
func firstEvent(log string) Event {
	file, err := os.Open(log)
	if err != nil {
		return Event{}
	}
	defer file.Close()
	lines := linesOf(file)
	lines.Scan()
	event, _ := decodeEvent(lines.Bytes(), &redactionRepairer{path: log})
	return event
}

func (r *Run) readIncidents(detail Detail, repairer *redactionRepairer) {
	for _, folder := range incidentFolders(r.Dir) {
		var incident Incident
		data, err := readIncidentJSON(filepath.Join(folder, incidentFile), detail)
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

// completeNodes sorts the run's nodes. The log of an earlier release lists none, so they are taken from the status
// and the incidents too.
func (r *Run) completeNodes() {
	if len(r.Nodes) == 0 {
		var status Status
		_ = ReadJSON(filepath.Join(r.Dir, statusFile), &status) // Without a status file, fewer nodes are known.
		for _, rank := range status.Ranks {
			r.Nodes = append(r.Nodes, rank.Node)
		}
	}
	r.Nodes = append(r.Nodes, r.Host)
	for _, incident := range r.Incidents {
		r.Nodes = append(r.Nodes, incident.Host)
		for _, group := range incident.Groups {
			r.Nodes = append(r.Nodes, group.Hosts...)
		}
	}
	slices.SortFunc(r.Nodes, compareNodeNames)
	r.Nodes = slices.DeleteFunc(slices.Compact(r.Nodes), func(name string) bool { return name == "" })
}

// compareNodeNames puts gpu9 before gpu10.
func compareNodeNames(a, b string) int {
	const digits = "0123456789"
	byStem := strings.Compare(strings.TrimRight(a, digits), strings.TrimRight(b, digits))
	return cmp.Or(byStem, cmp.Compare(len(a), len(b)), strings.Compare(a, b))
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

func linesOf(file io.Reader) *bufio.Scanner {
	lines := bufio.NewScanner(transform.NewReader(file, textDecoder()))
	lines.Buffer(nil, maxLineBytes)
	return lines
}

func readText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, _, err := transform.Bytes(textDecoder(), data)
	return text, err
}
