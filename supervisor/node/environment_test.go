package node

import (
	"strings"
	"testing"
)

func TestJobEnvironmentOverridesAnOuterStepwatch(t *testing.T) {
	t.Setenv("STEPWATCH_ATTEMPT", "9")
	t.Setenv("STEPWATCH_RESTARTS", "off")
	environ := jobEnvironment(2, true, []string{"EXTRA=1"})
	for name, want := range map[string]string{"STEPWATCH_ATTEMPT": "2", "STEPWATCH_RESTARTS": "", "EXTRA": "1"} {
		if got, _ := lookupVariable(environ, name); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
	if got, _ := lookupVariable(jobEnvironment(1, false, nil), "STEPWATCH_RESTARTS"); got != "off" {
		t.Errorf("without restarts, STEPWATCH_RESTARTS is %q", got)
	}
}

func TestPythonPath(t *testing.T) {
	for _, test := range []struct{ environ, want string }{
		{"", "/ours"},
		{"PYTHONPATH=src:/python", "/ours:src:/python"},
		{"PYTHONPATH=/outer/python/hook:/outer/python:src STEPWATCH_SOCKET=/outer/beat", "/ours:src"},
	} {
		if got := pythonPath([]string{"/ours"}, strings.Fields(test.environ)); got != test.want {
			t.Errorf("%q gives %q, want %q", test.environ, got, test.want)
		}
	}
}
