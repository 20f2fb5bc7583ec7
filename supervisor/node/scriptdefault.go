package node

// This file finds the value that a job's script gives to PYTHONPATH if that variable is empty, as in
// ${PYTHONPATH:-src}. Setting the variable for the hook would take that value from the job.

import (
	"os"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
)

var (
	// lineWithoutEffect matches a comment, and a command that only prints.
	lineWithoutEffect = lazy.Compile(`(?m)(?:^|\s)#.*$|^\s*(?:echo|printf)\b[^;&\n]*`)
	// defaultValue matches ${PYTHONPATH:-src} and its kin. Its group has the default.
	defaultValue = lazy.Compile(`\$\{PYTHONPATH:?[-=]((?:\$\{\w+\}|[^}\n])*)\}`)
	// testForEmpty matches [ -z "$PYTHONPATH" ], and extension matches the other branch that such a test often has.
	testForEmpty = lazy.Compile(`-z +"?\$\{?PYTHONPATH\b`)
	extension    = lazy.Compile(`PYTHONPATH=\S*\$\{?PYTHONPATH\b`)
	// plainValue matches text in which a shell expands nothing but variables.
	plainValue    = lazy.Compile(`^(?:[\w./:@+-]|\$[A-Za-z_]|\$\{[A-Za-z_]\w*\})*$`)
	changesFolder = lazy.Compile(`\b(?:cd|pushd)\b`)
)

// scriptsDefaultForPythonPath returns the default of the shell scripts that a command runs, or "" if they have none.
// isKnown is false if there is a default whose value only the shell can work out.
func scriptsDefaultForPythonPath(argv []string) (value string, isKnown bool) {
	scripts := lineWithoutEffect().ReplaceAllString(strings.Join(proc.ShellScriptsOf(argv), "\n"), "")
	if testForEmpty.Matches(scripts) && !extension.Matches(scripts) {
		return "", false
	}
	var defaults []string
	for _, match := range defaultValue().FindAllStringSubmatch(scripts, -1) {
		text := strings.NewReplacer(`"`, "", "''", "", "$(pwd)", "${PWD}").Replace(match[1])
		if text != "" && !slices.Contains(defaults, text) { // ${PYTHONPATH:-} only satisfies "set -u".
			defaults = append(defaults, text)
		}
	}
	switch {
	case len(defaults) == 0:
		return "", true
	case len(defaults) > 1 || !plainValue.Matches(defaults[0]):
		return "", false
	}
	return expandVariables(defaults[0], scripts)
}

// expandVariables expands a text as the scripts would. isKnown is false if they may give a variable another value.
func expandVariables(text, scripts string) (value string, isKnown bool) {
	isKnown = true
	value = os.Expand(text, func(name string) string {
		value := os.Getenv(name)
		if name == "PWD" {
			value, _ = os.Getwd()
		}
		mayChange := strings.Contains(scripts, name+"=") || name == "PWD" && changesFolder.Matches(scripts)
		isKnown = isKnown && value != "" && !mayChange
		return value
	})
	return value, isKnown
}
