package node

import (
	"testing"

	"stepwatch/internal/envlist"
)

func TestJobEnvironmentOverridesAnOuterStepwatch(t *testing.T) {
	t.Setenv("STEPWATCH_ATTEMPT", "9")
	t.Setenv("STEPWATCH_RESTARTS", "off")
	environ := jobEnvironment(2, true, []string{"EXTRA=1"})
	for name, want := range map[string]string{"STEPWATCH_ATTEMPT": "2", "STEPWATCH_RESTARTS": "", "EXTRA": "1"} {
		if got, _ := envlist.Lookup(environ, name); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
	if got, _ := envlist.Lookup(jobEnvironment(1, false, nil), "STEPWATCH_RESTARTS"); got != "off" {
		t.Errorf("without restarts, STEPWATCH_RESTARTS is %q", got)
	}
}
