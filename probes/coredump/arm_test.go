package coredump

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/internal/envlist"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mustArm(t *testing.T, folder string) ([]string, *Dumper) {
	t.Helper()
	environ, d, err := armIn(folder, nil)
	must(t, err)
	t.Cleanup(d.Close)
	return environ, d
}

func wantFiles(t *testing.T, folder string, want ...string) {
	t.Helper()
	got, _ := filepath.Glob(folder + "/*")
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("the files are %q, want %q", got, want)
	}
}

func TestOnlyTheFolderOfThePipesExists(t *testing.T) {
	folder := t.TempDir()
	environ, d := mustArm(t, folder)
	if got := filepath.Dir(envlist.Get(environ, pipeVariable)); got != folder {
		t.Errorf("the pipes are in %s, want %s", got, folder)
	}
	wantFiles(t, folder, d.prefix+lockName)
}

func TestTheUsersSettingsPreventArming(t *testing.T) {
	for _, setting := range []string{
		"CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1", "CUDA_ENABLE_USER_TRIGGERED_COREDUMP=0", "CUDA_COREDUMP_FILE=",
	} {
		environ, d, err := armIn(t.TempDir(), []string{setting})
		if err == nil || d != nil || !slices.Equal(environ, []string{setting}) {
			t.Errorf("%s gave %q and %v", setting, environ, err)
		}
	}
}

func TestNothingIsArmedWhereNoPipeCanBeMade(t *testing.T) {
	environ, d, err := armIn(filepath.Join(t.TempDir(), "missing"), nil)
	if err == nil || d != nil || environ != nil {
		t.Errorf("got %q and %v", environ, err)
	}
}

func TestOldDriversAndMPSPreventArming(t *testing.T) {
	err := checkNode(nil, 535)
	if err == nil || !strings.Contains(err.Error(), "driver 535 is older than 550") {
		t.Errorf("an old driver gave %v", err)
	}
	err = checkNode([]string{"CUDA_MPS_PIPE_DIRECTORY=/x"}, 550)
	if err == nil || !strings.Contains(err.Error(), "MPS") {
		t.Errorf("MPS gave %v", err)
	}
}

func TestUnsetInheritedLeavesTheUsersSettings(t *testing.T) {
	for name, c := range map[string]struct{ environ, want []string }{
		"an outer stepwatch's": {
			environ: append([]string{
				pipeVariable + "=/dev/shm/.stepwatch.cuda-A.%p",
				fileVariable + "=/dev/shm/.stepwatch.cuda-A.dumps-B/%p",
				"CUDA_COREDUMP_SHOW_PROGRESS=1",
			}, fixedSettings...),
			want: []string{"CUDA_COREDUMP_SHOW_PROGRESS=1"},
		},
		"the user's": {environ: fixedSettings, want: fixedSettings},
	} {
		t.Run(name, func(t *testing.T) {
			for _, entry := range c.environ {
				variable, value, _ := strings.Cut(entry, "=")
				t.Setenv(variable, value)
			}
			UnsetInherited()
			got := slices.DeleteFunc(os.Environ(), func(entry string) bool { return !isCoreDumpSetting(entry) })
			if !slices.Equal(got, c.want) {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestOnlyThePipesOfEndedRunsAreRemoved(t *testing.T) {
	folder := t.TempDir()
	_, live := mustArm(t, folder)
	_, killed := mustArm(t, folder)
	_, closed := mustArm(t, folder)
	anHourAgo := time.Now().Add(-time.Hour)
	for _, d := range []*Dumper{live, killed, closed} {
		must(t, unix.Mkfifo(d.prefix+"7", 0o600))
		must(t, os.Chtimes(d.prefix+lockName, anHourAgo, anHourAgo))
	}
	must(t, killed.lock.Close())
	closed.Close()
	_, next := mustArm(t, folder)
	wantFiles(t, folder, live.prefix+"7", live.prefix+lockName, next.prefix+lockName)
}

func TestARemovedPipeIsRestoredAtTheSecondCheck(t *testing.T) {
	folder := t.TempDir()
	restorer := pipeRestorer{prefix: folder + "/run.", wasMissing: map[string]bool{}}
	pipe := restorer.prefix + "7"
	must(t, unix.Mkfifo(pipe, 0o600))
	restorer.check()
	must(t, os.Remove(pipe))
	restorer.check()
	wantFiles(t, folder)
	restorer.check()
	info, err := os.Stat(pipe)
	if err != nil || info.Mode().Type() != os.ModeNamedPipe {
		t.Errorf("got %v and %v, want a pipe", info, err)
	}
}
