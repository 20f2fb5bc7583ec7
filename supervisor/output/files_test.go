package output

import (
	"os"
	"testing"
	"time"
)

func TestChangesCloseTogetherAreOneWrite(t *testing.T) {
	dir := t.TempDir()
	start := time.Now()
	write := func(name string, after time.Duration) {
		t.Helper()
		if err := os.WriteFile(dir+"/"+name, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		if err := os.Chtimes(dir+"/"+name, start, start.Add(after)); err != nil {
			t.Fatal(err)
		}
	}
	write("old.pt", 0)
	files := WatchFiles(t.Context(), []string{dir + "/*.pt"}, time.Hour)
	for _, step := range []struct {
		file        string
		after       time.Duration
		wantChanged bool
		wantCount   int
		wantNew     bool
	}{
		{"unwatched.txt", time.Minute, false, 0, false},
		{"old.pt", time.Minute, true, 1, false},
		{"new.pt", time.Minute + writeGap/2, true, 1, true},
		{"new.pt", time.Hour, true, 2, true},
		{"new.pt", time.Hour, false, 2, true},
	} {
		write(step.file, step.after)
		writes := files.Scan()
		changed := files.Changed()
		if changed != step.wantChanged || writes.Count != step.wantCount || writes.NewFileExists != step.wantNew {
			t.Errorf("%+v gives %v, %+v", step, changed, writes)
		}
	}
}
