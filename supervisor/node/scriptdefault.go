package node

// This file finds the value that a job's script gives to PYTHONPATH if that variable is empty, as in
// ${PYTHONPATH:-src}. Setting the variable for the hook would take that value from the job.

import (
	"os"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
)

// launchReadTimeout bounds each read of the job's files before the launch, since a folder on PATH may hang.
const launchReadTimeout = 2 * time.Second

var (
	// lineWithoutEffect matches a comment, and a command that only prints.
	lineWithoutEffect = lazy.Compile(`(?m)(?:^|\s)#.*$|^\s*(?:echo|printf)\b[^;&\n]*`)
	// defaultValue matches ${PYTHONPATH:-src} and similar forms. Its group has the default.
	defaultValue = lazy.Compile(`\$\{PYTHONPATH:?[-=]((?:\$\{\w+\}|[^}\n])*)\}`)
	// testOfValue matches a test such as [ -z "$PYTHONPATH" ], and make's form of a default.
	testOfValue  = lazy.Compile(`(?:\[|\btest) [^]\n]*PYTHONPATH\b|PYTHONPATH *\?=`)
	testForEmpty = lazy.Compile(`-[znv] +"?\$?\{?PYTHONPATH\b`)
	assignment   = lazy.Compile(`PYTHONPATH(?: *\?)?=`)
	// extension matches an assignment that keeps the old value, as the other branch of such a test often does.
	extension = lazy.Compile(`PYTHONPATH=\S*\$\{?PYTHONPATH\b`)
	// guardedValue matches ${PYTHONPATH:+:$PYTHONPATH} and similar forms, which add nothing for an empty variable.
	guardedValue = lazy.Compile(`\$\{PYTHONPATH:?\+(?:\$\{\w+\}|[^}\n])*\}`)
	// valueAsEntry matches an assignment in which an empty variable leaves an empty entry.
	valueAsEntry = lazy.Compile(`PYTHONPATH=\S*(?::"?\$\{?PYTHONPATH\b|\$\{?PYTHONPATH(?::?-(?:""|'')?)?\}?"?:)`)
	// plainValue matches text in which a shell expands nothing but variables.
	plainValue    = lazy.Compile(`^(?:[\w./:@+-]|\$[A-Za-z_]|\$\{[A-Za-z_]\w*\})*$`)
	changesFolder = lazy.Compile(`\b(?:cd|pushd)\b`)
)

// readScripts returns the text of the shell scripts that a command runs, without the lines that have no effect.
//
// Call it only once for a launch. If a folder hangs, a second reader would wait behind the keeper where no signal
// reaches it, and stepwatch could not exit.
func readScripts(argv []string) string {
	texts := guard.WithTimeout(launchReadTimeout, nil, func() []string { return proc.ShellScriptsOf(argv) })
	return lineWithoutEffect().ReplaceAllString(strings.Join(texts, "\n"), "")
}

// defaultPythonPath returns the entries that some scripts would put in the place of an empty PYTHONPATH. isKnown is
// false if there is a default whose value only the shell can work out.
func defaultPythonPath(scripts string) (entries []string, isKnown bool) {
	if !strings.Contains(scripts, "PYTHONPATH") { // Most launches then need not compile the expressions.
		return nil, true
	}
	if testOfValue.Matches(scripts) && assignment.Matches(scripts) && !extension.Matches(scripts) {
		return nil, false
	}
	var defaults []string
	for _, match := range defaultValue().FindAllStringSubmatch(scripts, -1) {
		text := strings.NewReplacer(`"`, "", "''", "", "$(pwd)", "${PWD}").Replace(match[1])
		if text != "" && !slices.Contains(defaults, text) { // ${PYTHONPATH:-} only satisfies "set -u".
			defaults = append(defaults, text)
		}
	}
	unguarded := guardedValue().ReplaceAllString(scripts, "")
	leavesEmptyEntry := valueAsEntry.Matches(unguarded) && !testForEmpty.Matches(scripts)
	switch {
	case len(defaults) == 0 && leavesEmptyEntry: // Python takes an empty entry for the working directory.
		return []string{""}, true
	case len(defaults) == 0:
		return nil, true
	case len(defaults) > 1 || !plainValue.Matches(defaults[0]):
		return nil, false
	}
	value, isKnown := expandVariables(defaults[0], scripts)
	return strings.Split(value, ":"), isKnown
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
