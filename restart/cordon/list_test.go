package cordon

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks that an error's message contains a text. An empty text stands for no error.
func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("the error is %v, want %q", err, text)
	}
}

// writeFile writes an executable file, and makes its directory if need be.
func writeFile(t *testing.T, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, []byte(content), 0o700))
}

func TestManyJobsWriteAtOnce(t *testing.T) {
	const jobCount, limit = 40, 3
	list := List(t.TempDir())
	var reservations atomic.Int32
	var jobs sync.WaitGroup
	for i := range jobCount {
		jobs.Go(func() {
			node := fmt.Sprint("node", i)
			if reserved, _, _ := list.reserve("../array", node, limit); reserved {
				reservations.Add(1)
			}
			for _, entry := range []Entry{{Node: node}, {Node: "expired", Expires: time.Unix(1, 0)}} {
				if err := list.Add(entry); err != nil {
					t.Error(err)
				}
			}
			if _, err := list.Entries(); err != nil {
				t.Error(err)
			}
		})
	}
	jobs.Wait()
	entries, _ := list.Entries()
	if len(entries) != jobCount || reservations.Load() != limit {
		t.Errorf("%d entries and %d reservations, want %d and %d", len(entries), reservations.Load(), jobCount, limit)
	}
}

func TestUnreadableEntriesAreNamedAndKept(t *testing.T) {
	list := List(t.TempDir())
	files := map[string]string{
		"1.json": `{"format":1,"node":"a","time":"2026-12-25T10:00:00Z","expires":"2999-01-01T00:00:00Z",` +
			`"reason":"r","evidence":[],"job":"7"}`,
		"bom.json":   "\ufeff{\"node\": \"b\", \"added later\": 1}\r\n",
		"newer.json": `{"format":2,"node":"c","expires":"2001-01-01T00:00:00Z"}`,
		"empty.json": "",
		"list.json":  "[]",
		"name.json":  `{"node":"x,y"}`,
		"notes.txt":  "mine",
	}
	for name, content := range files {
		writeFile(t, filepath.Join(list.dir(), name), content)
	}
	must(t, list.Add(Entry{Node: "a"}))
	entries, err := list.Entries()
	if fmt.Sprint(NodeNames(entries)) != "[a b]" || strings.Count(fmt.Sprint(err), "cannot read") != 4 {
		t.Errorf("the list is %v, with %v", NodeNames(entries), err)
	}
	if left, _ := os.ReadDir(list.dir()); len(left) != len(files)+1 {
		t.Errorf("only %v are left", left)
	}
}
