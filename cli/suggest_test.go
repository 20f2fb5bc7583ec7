package cli

import (
	"slices"
	"strings"
	"testing"
)

func TestSuggestionsGoByMeaningOrStaySilent(t *testing.T) {
	for typed, want := range map[string]string{
		"timout":       "timeout",
		"timeuot":      "timeout",
		"time-out":     "timeout",
		"MAX_RESTARTS": "max-restarts",
		"max-restart":  "max-restarts",
		"checkpoints":  "checkpoint",
		"warm":         "warm-restart",
		"retries":      "max-restarts",
		"dry-run":      "observe",
		"notify":       "on-exit",
		"on-failure":   "on-incident",
		"resume":       "restart-args",
		// Each of these is a letter or two away from a flag with another meaning.
		"inject":       "",
		"capture":      "",
		"no-cordon":    "",
		"no-incident":  "",
		"no-exit":      "",
		"min-restarts": "",
		"connect":      "",
		"header":       "",
		"no":           "",
		"on":           "",
		"max":          "",
		"lr":           "",
		"":             "",
	} {
		if got := suggestName(typed, settingNames()); got != want {
			t.Errorf("%q gets the suggestion %q, want %q", typed, got, want)
		}
	}
}

func TestOtherNamesLeadToTheirFlags(t *testing.T) {
	for flag, names := range otherNames {
		for _, name := range names {
			if got := suggestName(name, settingNames()); got != flag {
				t.Errorf("%q gets the suggestion %q, want %q", name, got, flag)
			}
		}
	}
}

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
