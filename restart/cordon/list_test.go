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

func TestManyJobsAtOnce(t *testing.T) {
	list := List(t.TempDir())
	var granted atomic.Int32
	var jobs sync.WaitGroup
	for i := range 40 {
		jobs.Go(func() {
			node := fmt.Sprint("node", i)
			if ok, _, _ := list.Claim("../array", node, 3); ok {
				granted.Add(1)
			}
			for _, entry := range []Entry{{Node: node}, {Node: "old", Expires: time.Unix(1, 0)}} {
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
	if entries, _ := list.Entries(); len(entries) != 40 || granted.Load() != 3 {
		t.Errorf("%d entries and %d claims, want 40 and 3", len(entries), granted.Load())
	}
}

func TestStoredEntries(t *testing.T) {
	list := List(t.TempDir())
	files := map[string]string{
		"1.json":     `{"format":1,"node":"a","time":"2026-12-25T10:00:00Z","expires":"2999-01-01T00:00:00Z","reason":"r","evidence":[],"job":"7"}`,
		"bom.json":   "\ufeff{\"node\": \"b\", \"added later\": 1}\r\n",
		"newer.json": `{"format":2,"node":"c","expires":"2001-01-01T00:00:00Z"}`,
		"empty.json": "", "list.json": "[]", "name.json": `{"node":"x,y"}`, "notes.txt": "mine",
	}
	_ = os.MkdirAll(list.dir(), 0o700)
	for name, content := range files {
		_ = os.WriteFile(filepath.Join(list.dir(), name), []byte(content), 0o600)
	}
	if err := list.Add(Entry{Node: "a"}); err != nil {
		t.Fatal(err)
	}
	entries, err := list.Entries()
	if fmt.Sprint(Names(entries)) != "[a b]" || strings.Count(fmt.Sprint(err), "cannot read") != 4 {
		t.Errorf("the list is %v, with %v", Names(entries), err)
	}
	if left, _ := os.ReadDir(list.dir()); len(left) != len(files)+1 {
		t.Errorf("only %v are left", left)
	}
}
