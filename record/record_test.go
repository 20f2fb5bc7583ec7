package record

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
)

func encoded(text string) EncodeFunc {
	return func() ([]byte, error) { return []byte(text), nil }
}

func writeRun(t *testing.T) (dir string) {
	t.Helper()
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	w := Create("", true, func(err error) { t.Error(err) })
	w.Append(Event{Kind: RunStarted, Format: Format, EvidenceFormat: 1, Command: []string{"train"}})
	for attempt := 1; attempt <= 2; attempt++ {
		w.Append(Event{Kind: AttemptStarted, Attempt: attempt})
		w.Append(Event{Kind: Stalled, Attempt: attempt})
		incident := NewIncident(time.Now(), diagnose.Diagnosis{Cause: diagnose.Lock}, nil)
		incident.Attempt = attempt
		w.SaveIncident(incident, "", encoded("incident"))
	}
	w.Append(Event{Kind: "of-a-later-version"})
	w.Append(Event{Kind: RunEnded, ExitCode: new(0)})
	w.Close(time.Minute)
	return w.Dir()
}

func edit(t *testing.T, path string, change func(string) string) {
	t.Helper()
	data, err := os.ReadFile(path)
	if err == nil {
		err = os.WriteFile(path, []byte(change(string(data))), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryCutOfTheLogOpens(t *testing.T) {
	path := filepath.Join(writeRun(t), eventsFile)
	whole, _ := os.ReadFile(path)
	for size := len(whole); size > strings.Index(string(whole), "\n"); size-- {
		_ = os.Truncate(path, int64(size))
		run, err := Read("")
		hasLastLine := size >= len(whole)-1
		if err != nil || len(run.Incidents) != 2 || len(run.Damage) > 1 || (run.ExitCode != nil) != hasLastLine {
			t.Fatalf("at %d bytes: %+v, %v", size, run, err)
		}
	}
}

func TestDamageCostsOnlyItself(t *testing.T) {
	dir := writeRun(t)
	edit(t, filepath.Join(dir, eventsFile), func(s string) string {
		return "\ufeff" + strings.Replace(strings.ReplaceAll(s, "\n", "\r\n"), "\n", "\n\x00\x00\n", 1)
	})
	edit(t, filepath.Join(dir, incidentsDir, "0001", incidentFile), func(s string) string { return s[:20] })
	run, err := Read(dir)
	if err != nil {
		t.Fatal(err)
	}
	if len(run.Attempts) != 2 || len(run.Damage) != 2 || len(run.Incidents) != 1 || run.Incidents[0].Attempt != 2 {
		t.Errorf("got %+v", run)
	}
	if len(run.Notices) != 1 || run.Notices[0].Attempt != 1 {
		t.Errorf("the stall whose incident is lost does not show: %+v", run.Notices)
	}
}

func TestNewerFormatIsRefused(t *testing.T) {
	dir := writeRun(t)
	edit(t, filepath.Join(dir, eventsFile), func(s string) string {
		return strings.Replace(s, `"format":1`, `"format":2`, 1)
	})
	if _, err := Read(dir); err == nil || !strings.Contains(err.Error(), "newer stepwatch") {
		t.Errorf("got %v", err)
	}
}
