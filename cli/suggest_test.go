package cli

import (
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
