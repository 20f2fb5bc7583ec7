package cli

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestUnknownVariables(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
	got := unknownVariables([]string{
		"STEPWATCH_TIMEOUT=5", "STEPWATCH_SOCKET=/x", "STEPWATCH_BIN=/x", "STEPWATCH_EMPTY=", "STEPWATCHER=1",
		"STEPWATCH_SERVICE_HOST=10.0.0.2", "stepwatch_own=1", "OMPI_STEPWATCH_CONTACT={}",
		"STEPWATCH_TIMOUT=5", "STEPWATCH_PATIENCE=5", "stepwatch_observe=1",
	})
	for i := range got {
		got[i] = strings.Replace(got[i], " is not a setting of stepwatch, and is ignored", "", 1)
	}
	want := []string{
		"STEPWATCH_PATIENCE",
		"STEPWATCH_TIMOUT; did you mean STEPWATCH_TIMEOUT?",
		"stepwatch_observe; did you mean STEPWATCH_OBSERVE?",
	}
	if !slices.Equal(got, want) {
		t.Errorf("the warnings are %q, want %q", got, want)
	}
}

// A stepwatch within a job must not warn of a variable that an outer stepwatch has set.
func TestEveryVariableInTheSourceIsKnown(t *testing.T) {
	variable := regexp.MustCompile(`"(STEPWATCH_[A-Z_]+)["=]`)
	found := 0
	for _, folder := range []string{"clients", "internal", "launcher", "probes", "supervisor"} {
		err := filepath.WalkDir("../"+folder, func(path string, _ fs.DirEntry, err error) error {
			if !slices.Contains([]string{".go", ".py"}, filepath.Ext(path)) || strings.HasSuffix(path, "_test.go") {
				return err
			}
			source, err := os.ReadFile(path)
			for _, match := range variable.FindAllStringSubmatch(string(source), -1) {
				found++
				if !isKnownVariable(match[1]) {
					t.Errorf("%s has %s, which ownVariables lacks", path, match[1])
				}
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	if found == 0 {
		t.Error("no variable was found")
	}
}
