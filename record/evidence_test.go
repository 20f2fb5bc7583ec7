package record

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func evidenceNames(t *testing.T, path string) string {
	t.Helper()
	files, err := FindEvidence(path)
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	for _, file := range files {
		names = append(names, file.Name)
	}
	return strings.Join(names, " ")
}

func TestEvidenceIsFoundByAnyPartOfTheRecord(t *testing.T) {
	dir := writeRun(t)
	for path, want := range map[string]string{
		"":                                "incident-0001 incident-0002",
		"events.jsonl":                    "incident-0001 incident-0002",
		"incidents/":                      "incident-0001 incident-0002",
		"incidents/0002/":                 "incident-0002",
		"incidents/0002/incident.json":    "incident-0002",
		"incidents/0002/evidence.json.gz": "incident-0002",
	} {
		path = dir + "/" + path
		if got := evidenceNames(t, path); got != want || !IsForReplay(path) {
			t.Errorf("%s has the evidence %q, want %q", path, got, want)
		}
	}
}

func TestALongerPauseReplacesAShorterOne(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	w := Create("", true, func(err error) { t.Error(err) })
	w.Append(Event{Kind: RunStarted, Format: Format, EvidenceFormat: 1})
	w.SavePauseEvidence(1, 0, encoded("first"))
	w.SavePauseEvidence(2, 0, encoded("second"))
	w.SavePauseEvidence(3, 1, encoded("third"))
	w.SaveEndEvidence(encoded("end"))
	w.Close(time.Minute)
	if got := evidenceNames(t, w.Dir()); got != "pause-0002 pause-0003 end" {
		t.Errorf("the run has the evidence %q", got)
	}
}

func TestLostEvidenceIsStillListed(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	w := Create("", true, func(err error) { t.Error(err) })
	w.Append(Event{Kind: RunStarted, Format: Format, EvidenceFormat: 1})
	for _, kind := range []Kind{AttemptEnded, Decided, AttemptEnded, Decided, AttemptEnded} {
		w.Append(Event{Kind: kind})
	}
	w.Append(Event{Kind: RunEnded, ExitCode: new(0)})
	w.Close(time.Minute)
	if got := evidenceNames(t, w.Dir()); got != "incident-0001 incident-0002 end" {
		t.Errorf("the run has the evidence %q", got)
	}
}

func TestARunWithoutItsLogKeepsItsEvidence(t *testing.T) {
	dir := writeRun(t)
	if err := os.Remove(filepath.Join(dir, eventsFile)); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{dir, filepath.Join(dir, incidentsDir)} {
		if got := evidenceNames(t, path); got != "incident-0001 incident-0002" {
			t.Errorf("%s has the evidence %q", path, got)
		}
	}
}

func TestARunWithAnEmptyLogKeepsItsEvidence(t *testing.T) {
	dir := writeRun(t)
	if err := os.Truncate(filepath.Join(dir, eventsFile), 0); err != nil {
		t.Fatal(err)
	}
	if got := evidenceNames(t, dir); got != "incident-0001 incident-0002" {
		t.Errorf("the run has the evidence %q", got)
	}
}

func TestAnArchiveMustBeUnpacked(t *testing.T) {
	for _, name := range []string{"run.zip", "run.tar.gz", "run.tgz"} {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := FindEvidence(path)
		if !IsForReplay(path) || err == nil || !strings.Contains(err.Error(), "unpack") {
			t.Errorf("%s gives %v", name, err)
		}
	}
}

func TestTheFirstReleaseHasNoEvidence(t *testing.T) {
	run := filepath.Join(releasedFiles, "run")
	for _, path := range []string{run, incidentFolders(run)[0]} {
		_, err := FindEvidence(path)
		if _, ok := errors.AsType[*NoEvidenceError](err); !ok {
			t.Errorf("%s gives %v", path, err)
		}
	}
}

func TestFailedEvidenceDoesNotCostTheIncident(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	var warning error
	w := Create("", true, func(err error) { warning = err })
	w.SaveIncident(Incident{}, "", func() ([]byte, error) { panic("on purpose") })
	w.Close(time.Minute)
	_, err := os.Stat(filepath.Join(w.Dir(), incidentsDir, "0001", incidentFile))
	if err != nil || warning == nil {
		t.Errorf("the incident gives %v, and the warning is %v", err, warning)
	}
}
