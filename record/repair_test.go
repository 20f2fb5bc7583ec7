package record

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
)

const releasedFiles = "../e2e/testdata/format1"

// damagedCopy copies files of the first release, and redacts a value in them in the way that release did.
func damagedCopy(t *testing.T, folder, name, value string, changed time.Time) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), name)
	err := os.CopyFS(dir, os.DirFS(filepath.Join(releasedFiles, folder)))
	if err != nil {
		t.Fatal(err)
	}
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		edit(t, path, func(text string) string { return strings.ReplaceAll(text, value, secret.Marker) })
		return os.Chtimes(path, changed, changed)
	})
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

func mustRead(t *testing.T, dir string) *Run {
	t.Helper()
	run, err := Read(dir)
	if err != nil {
		t.Fatal(err)
	}
	return run
}

func contentOf(run Run) string {
	run.Dir = ""
	run.Damage = nil
	data, _ := json.Marshal(run)
	return string(data)
}

func TestRecordsThatOldRedactionDamagedOpenWhole(t *testing.T) {
	want := contentOf(*mustRead(t, filepath.Join(releasedFiles, "run")))
	ended := time.Date(2026, 12, 25, 11, 7, 14, 0, time.UTC)
	copiedLater := ended.AddDate(1, 2, 3)
	for _, c := range []struct {
		value, folder string
		changed       time.Time
		source        string
	}{
		{"2026-12-25", "run", ended, "last change"},
		{"2026-12-25", "20261225-110710-30478", copiedLater, "folder's name"},
		{"2026-12-", "run", ended, "last change"},
		{"2026-12-25T11", "run", ended, "last change"},
		{"12-25T11:07", "run", ended, "last change"},
		{"run-started", "run", ended, ""},
		{"-started", "run", ended, ""},
		{"attempt-", "run", ended, ""},
		{"first-step", "run", ended, ""},
		{"run-ended", "run", ended, ""},
		{"exit_code", "run", ended, ""},
		{"quiet_seconds", "run", ended, ""},
	} {
		run := mustRead(t, damagedCopy(t, "run", c.folder, c.value, c.changed))
		if contentOf(*run) != want {
			t.Errorf("with %s the run is\n%s\nwant\n%s", c.value, contentOf(*run), want)
		}
		damage := strings.Join(run.Damage, "\n")
		if !strings.HasSuffix(damage, c.source) || len(run.Damage) != min(len(c.source), 1) {
			t.Errorf("with %s the damage is %q", c.value, damage)
		}
	}
}

func TestDamagedDateOfARunOverMidnight(t *testing.T) {
	want := []string{
		"2026-12-24T23:50:00+09:00", "2026-12-25T00:10:00+09:00",
		"2026-12-25T23:55:00+09:00", "2026-12-26T00:05:00+09:00",
	}
	for _, date := range []string{"2026-12-24", "2026-12-25", "2026-12-26"} {
		log := `{"event":"run-started","format":1,"command":["train"]}` + "\n"
		for _, stamp := range want {
			log += `{"time":"` + strings.Replace(stamp, date, secret.Marker, 1) + `","event":"warned"}` + "\n"
		}
		path := filepath.Join(t.TempDir(), eventsFile)
		err := os.WriteFile(path, []byte(log), 0o600)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, notice := range mustRead(t, path).Notices {
			got = append(got, notice.Time.Format(time.RFC3339))
		}
		if !slices.Equal(got, want) {
			t.Errorf("without %s the times are %q", date, got)
		}
	}
}

func TestDamagedEntryOfTheNodeListOpens(t *testing.T) {
	dir := damagedCopy(t, "nodes", "nodes", "2026-12-25", time.Unix(0, 0))
	var entry struct{ Time time.Time }
	err := ReadJSON(filepath.Join(dir, "20261225-110714-22YCUBGUIYLG.json"), &entry)
	if err != nil || entry.Time.Format(time.RFC3339Nano) != "2026-12-25T11:07:14.324062633Z" {
		t.Errorf("got %v, %v", entry.Time, err)
	}
}

func TestDamagedNamesAndEscapesOfAnIncident(t *testing.T) {
	const stored = `{"trigger": "[redacted]", "cause": "[redacted]mismatch",
		"output": ["a\[redacted]", "b\\[redacted]", "c\u00[redacted]"]}`
	var incident Incident
	err := new(redactionRepairer).decode([]byte(stored), &incident)
	if err != nil {
		t.Fatal(err)
	}
	wantOutput := []string{"a[redacted]", `b\[redacted]`, "c[redacted]"}
	namesRestored := incident.Trigger == "silent-rank" && incident.Cause == diagnose.CollectiveMismatch
	if !namesRestored || !slices.Equal(incident.Output, wantOutput) {
		t.Errorf("got %+v", incident)
	}
}

func TestSecretsInAnOldCommandAreNotShown(t *testing.T) {
	dir := writeRun(t)
	edit(t, filepath.Join(dir, eventsFile), func(log string) string {
		return strings.Replace(log, `"train"`, `"train","--api-key","invented-4711"`, 1)
	})
	edit(t, filepath.Join(dir, incidentsDir, "0001", incidentFile), func(incident string) string {
		return strings.Replace(incident, `"summary": ""`, `"summary": "bad invented-4711"`, 1)
	})
	run := mustRead(t, dir)
	if run.Command[2] != secret.Marker || run.Incidents[0].Summary != "bad [redacted]" {
		t.Errorf("got %+v", run)
	}
}
