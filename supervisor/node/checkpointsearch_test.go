package node

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stepwatch/internal/proc"
	"stepwatch/probes/inspect"
)

func TestFoldersInWhichATrainerMaySave(t *testing.T) {
	got := checkpointFoldersOf(inspect.Program{
		Args:              strings.Fields("/usr/bin/python train.py --out=/scratch/run ../other --cache /tmp --lr 3"),
		WorkingDir:        "/home/project/code",
		FilesBeingWritten: []proc.File{{Path: "/logs/run/events"}},
	})
	want := []string{"/home/project/code", "/scratch/run", "/home/project/other", "/logs/run"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSearchForCheckpoints(t *testing.T) {
	root := t.TempDir()
	t.Chdir(root)
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, path := range strings.Fields(`
		job/last.pt job/train.log job/.cache/model.pt job/venv/site-packages/weights.pt scratch/step-5/model.bin`) {
		check(os.MkdirAll(filepath.Dir(path), 0o700))
		check(os.WriteFile(path, []byte("weights"), 0o600))
	}
	check(os.WriteFile("job/empty.pt", nil, 0o600))
	check(os.Symlink("../scratch", "job/outputs"))
	check(syscall.Mkfifo("pipe", 0o600))
	check(os.Symlink("../pipe", "job/pipe"))

	var got []string
	for _, found := range searchCheckpoints([]string{root + "/job", root + "/missing", root + "/pipe"}) {
		got = append(got, strings.TrimPrefix(found.Path, root))
	}
	if want := []string{"/job/last.pt", "/job/outputs/step-5/model.bin"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
