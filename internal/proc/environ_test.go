package proc_test

import (
	"strings"
	"testing"

	"stepwatch/internal/proc"
	"stepwatch/launcher"
)

func TestChildrenDoNotGetPrivateVariables(t *testing.T) {
	t.Setenv("STEPWATCH_SECRET", "private-value")
	t.Setenv(launcher.ContactVariable, "private-value")
	t.Setenv("STEPWATCH_SECRET_OTHER", "public-value")
	environment := strings.Join(proc.EnvironForChildren(), "\n")
	if strings.Contains(environment, "private-value") {
		t.Error("a private variable is kept")
	}
	if !strings.Contains(environment, "public-value") {
		t.Error("a variable with a similar name is dropped")
	}
}
