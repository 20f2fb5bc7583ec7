package cli

// This file finds the flag that a user has meant by an unknown name. A wrong suggestion is worse than none, because
// the user will follow it. So a name that only looks somewhat like a flag gets no suggestion.

import (
	"slices"
	"strings"

	"github.com/xrash/smetrics"
)

// otherNames has, for some flags, the names that people try for the same purpose.
var otherNames = map[string][]string{
	"timeout": {
		"hang-timeout", "stall-timeout", "idle-timeout", "step-timeout", "heartbeat-timeout", "watchdog-timeout",
		"rank-heartbeat-timeout", "ft-rank-heartbeat-timeout",
	},
	"startup-timeout": {
		"start-timeout", "init-timeout", "initial-timeout", "initial-rank-heartbeat-timeout",
		"ft-initial-rank-heartbeat-timeout",
	},
	"max-restarts":   {"restarts", "retries", "retry", "max-retries", "max-attempts", "attempts", "num-restarts"},
	"backoff":        {"delay", "restart-delay", "retry-delay"},
	"kill-after":     {"grace", "grace-period", "kill-timeout", "term-timeout"},
	"observe":        {"dry-run", "no-kill", "monitor", "monitor-only", "observe-only", "watch-only", "report-only"},
	"restart-args":   {"resume", "resume-args"},
	"checkpoint":     {"checkpoint-dir", "checkpoint-glob", "checkpoint-path", "ckpt", "ckpt-dir"},
	"progress-regex": {"regex", "step-regex", "progress-pattern"},
	"no-inject":      {"no-hook"},
	"dir":            {"directory", "run-dir", "log-dir", "output-dir", "state-dir"},
	"on-exit": {
		"notify", "mail", "email", "webhook", "slack", "on-end", "on-finish", "on-done", "on-success", "on-complete",
	},
	"on-incident":    {"on-failure", "on-fail", "on-error", "on-crash", "on-hang", "on-stall", "on-restart"},
	"on-warning":     {"on-warn", "on-alert", "on-slowdown"},
	"metrics-listen": {"metrics-port", "metrics-address", "prometheus"},
	"verbose":        {"v", "debug", "log-level"},
	"config":         {"config-file", "conf", "settings"},
	"check":          {"health-check"},
	"cordon":         {"drain"},
	"nodes":          {"nnodes", "num-nodes"},
	"leader":         {"master", "master-addr"},
}

// suggestName returns the known name that the unknown one most likely stands for, or "" if there is no such name.
func suggestName(unknown string, known []string) string {
	name := strings.ToLower(strings.ReplaceAll(strings.TrimLeft(unknown, "-"), "_", "-"))
	tests := []func(candidate string) bool{
		func(candidate string) bool { return withoutDashes(name) == withoutDashes(candidate) },
		func(candidate string) bool { return slices.Contains(otherNames[candidate], name) },
		func(candidate string) bool { return isMisspelt(name, candidate) },
		func(candidate string) bool { return name != "no" && strings.HasPrefix(candidate, name+"-") },
	}
	for _, fits := range tests {
		fitting := slices.DeleteFunc(slices.Clone(known), func(candidate string) bool { return !fits(candidate) })
		if len(fitting) == 1 {
			return fitting[0]
		}
	}
	return ""
}

func withoutDashes(name string) string { return strings.ReplaceAll(name, "-", "") }

// isMisspelt reports whether two names differ only by typos within their words.
func isMisspelt(name, candidate string) bool {
	return slices.EqualFunc(strings.Split(name, "-"), strings.Split(candidate, "-"), isSameButForATypo)
}

// isSameButForATypo demands that short words are equal, since "no" and "on", or "min" and "max", are opposites.
func isSameButForATypo(typed, word string) bool {
	const minLength = 4
	if len(word) < minLength || typed == "" || typed[0] != word[0] {
		return typed == word
	}
	edits := smetrics.WagnerFischer(typed, word, 1, 1, 1)
	hasSwappedLetters := edits == 2 && slices.Equal(sortedLetters(typed), sortedLetters(word))
	return edits <= 1 || hasSwappedLetters
}

func sortedLetters(word string) []byte { return slices.Sorted(slices.Values([]byte(word))) }
