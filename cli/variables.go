package cli

// This file reads the settings that are given as STEPWATCH_ variables, and finds the misspelt ones.

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

const variablePrefix = "STEPWATCH_"

// These STEPWATCH_ variables, listed without the prefix, are not settings but must not cause a warning.
var (
	// ownVariables are those that stepwatch gives to a job or to a user's command, which may start stepwatch again,
	// and the secret of peers.
	ownVariables = []string{
		"ACTION", "ATTEMPT", "CAUSE", "COLD_START", "COLLECTIVE_TIMEOUT", "CONTACT", "ERROR", "EVENT", "EXIT_CODE",
		"HOLD_ERROR", "HOOK", "IMAGE_LACKS_SHELL", "IMPORTS", "NODE", "OUTCOME", "PID", "RANK", "REASON",
		"RESCUE_TRAINERS", "RESTARTS", "RUN_DIR", "SECRET", "SOCKET", "SUMMARY", "WARNING",
	}
	// scriptVariables are those that module files and batch scripts commonly define for any program.
	scriptVariables = []string{
		"ARGS", "BASE", "BIN", "CMD", "EXE", "FLAGS", "HOME", "OPTIONS", "OPTS", "PATH", "PREFIX", "ROOT", "VERSION",
	}
)

// variableOf returns the environment variable that can stand in for a flag.
func variableOf(flag string) string {
	return variablePrefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// settingsFromVariables reads the variables of the named flags. An empty variable counts as not given.
func settingsFromVariables(names []string) settings {
	found := settings{}
	for _, name := range names {
		variable := variableOf(name)
		if value := os.Getenv(variable); value != "" {
			found[name] = setting{values: []string{value}, source: source{kind: fromVariable, name: variable}}
		}
	}
	return found
}

// unknownVariables describes each STEPWATCH_ variable of an environment that has no effect.
func unknownVariables(environ []string) []string {
	var problems []string
	for _, entry := range environ {
		variable, value, _ := strings.Cut(entry, "=")
		isOurs := strings.HasPrefix(strings.ToUpper(variable), variablePrefix)
		if !isOurs || value == "" || isKnownVariable(variable) {
			continue
		}
		problem := variable + " is not a setting of stepwatch, and is ignored"
		if meant := suggestName(variable[len(variablePrefix):], settingNames()); meant != "" {
			problem += fmt.Sprintf("; did you mean %s?", variableOf(meant))
		} else if !strings.HasPrefix(variable, variablePrefix) {
			continue // A name in lower case is most likely a script's own.
		}
		problems = append(problems, problem)
	}
	slices.Sort(problems)
	return problems
}

func isKnownVariable(variable string) bool {
	name := strings.TrimPrefix(variable, variablePrefix)
	// Kubernetes defines such variables in every pod for a service whose name begins with "stepwatch".
	isOfKubernetes := os.Getenv("KUBERNETES_SERVICE_HOST") != "" &&
		(strings.Contains(variable, "_SERVICE_") || strings.Contains(variable, "_PORT"))
	if isOfKubernetes || slices.Contains(ownVariables, name) || slices.Contains(scriptVariables, name) {
		return true
	}
	return slices.ContainsFunc(settingNames(), func(flag string) bool { return variableOf(flag) == variable })
}
