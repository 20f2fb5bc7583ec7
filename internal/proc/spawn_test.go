package proc

import (
	"os"
	"path/filepath"
	"testing"
)

func TestLookPathPrefersAnExecutableFile(t *testing.T) {
	first := t.TempDir()
	second := t.TempDir()
	t.Setenv("PATH", first+":"+second)
	must(t, os.WriteFile(first+"/train", nil, 0o644))
	expect(t, "only a file that is not executable", lookPath("train"), first+"/train")
	must(t, os.WriteFile(second+"/train", nil, 0o755))
	expect(t, "an executable file further on", lookPath("train"), second+"/train")
	must(t, os.Mkdir(first+"/data", 0o755))
	expect(t, "a directory", lookPath("data"), "")
}

func TestWhichScriptsNeedTheirOwnGroup(t *testing.T) {
	for script, want := range map[string]bool{
		"trap 'kill 0' EXIT":         true,
		"trap 'kill -s TERM 0' EXIT": true,
		"trap 'pkill -g 0' EXIT":     true,
		"# trap 'kill 0' EXIT":       false,
		"trap 'kill -0 $pid' EXIT":   false,
		"kill 0":                     false,
	} {
		path := filepath.Join(t.TempDir(), "run.sh")
		must(t, os.WriteFile(path, []byte(script), 0o755))
		for _, argv := range [][]string{{"bash", "-c", script}, {"env", "/bin/sh", "-e", path}, {path}} {
			expect(t, script+" through "+argv[0], needsOwnGroup(argv), want)
		}
	}
}
