package proc

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestDescendantsLeaveOutTheChildrenOfAnEarlierOwnerOfAPid(t *testing.T) {
	root := Process{PID: 10, Start: 100}
	table := processTable{
		10: {{PID: 11, Start: 100}, {PID: 12, Start: 99}, {PID: 13, Start: 101}},
		11: {{PID: 14, Start: 100}},
		14: {root},
	}
	expect(t, "pids", pidsOf(table.withDescendants([]Process{root})), []int{10, 11, 13, 14})
}

func TestHistoryRemembersExitedProcessesForAWhile(t *testing.T) {
	history := newProcessHistory()
	defer history.close()
	start := time.Now()
	history.recordScan([]Process{
		{PID: 11, Parent: 10, Start: 9},
		{PID: 12, Parent: 10, Start: 9},
		{PID: 13, Parent: 10, Start: 5},
	}, start)
	history.recordScan(nil, start.Add(forgetAfter))
	expect(t, "the youngest child", history.youngestChild(10), 12)

	history.recordScan([]Process{{PID: 12, Parent: 99, Start: 70}}, start.Add(2*forgetAfter))
	_, isRemembered := history.find(11)
	expect(t, "an old process is remembered", isRemembered, false)
	reused, _ := history.find(12)
	expect(t, "the parent after the pid was reused", reused.parent, 99)
}

func TestWrittenLeavesOutReadersAndAppenders(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	flagsByName := map[string]int{"checkpoint": os.O_WRONLY, "data": os.O_RDONLY, "log": os.O_WRONLY | os.O_APPEND}
	for name, flags := range flagsByName {
		file, err := os.OpenFile(filepath.Join(dir, name), flags|os.O_CREATE, 0o600)
		must(t, err)
		defer file.Close()
		_, _ = file.WriteString("12345")
	}
	var got []File
	for _, file := range FilesBeingWritten(os.Getpid()) {
		if filepath.Dir(file.Path) == dir {
			got = append(got, file)
		}
	}
	expect(t, "files", got, []File{{Path: filepath.Join(dir, "checkpoint"), Offset: 5}})
}
