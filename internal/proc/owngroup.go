package proc

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// maxScriptSize is the size of the largest wrapper script that is read.
const maxScriptSize = 1 << 20

var (
	shells = []string{"sh", "bash", "dash", "zsh", "ksh"}
	// killsGroup matches "kill 0" and "pkill -g 0", with or without a signal, outside comments.
	killsGroup = lazy.Compile(`(?m)^[^#\n]*\bp?kill(?: +(?:-s +\w+|-[\w-]+))* +0\b`)
)

// needsOwnGroup reports whether the keeper must start a command outside the supervisor's process group.
//
// A wrapper script with "trap 'kill 0' EXIT" kills its whole process group as it ends. Without stepwatch that kill does
// no harm, because the work is over. But a restart needs two other members of the group to survive: the batch script
// that has called us, and the tee that takes our output. We cannot move a running process to another group, so we
// decide beforehand from the script's text.
func needsOwnGroup(argv []string) bool {
	return slices.ContainsFunc(scriptsOf(argv), func(script string) bool {
		return strings.Contains(script, "trap") && killsGroup.Matches(script)
	})
}

// scriptsOf returns the texts that a shell may run for a command.
func scriptsOf(argv []string) []string {
	shellIndex := slices.IndexFunc(argv, func(arg string) bool { return slices.Contains(shells, filepath.Base(arg)) })
	if shellIndex < 0 {
		return []string{readScript(lookPath(argv[0]))}
	}
	for _, arg := range argv[shellIndex+1:] {
		if !strings.HasPrefix(arg, "-") {
			// After "sh -c" the argument is the script itself. Otherwise the argument is the script's path.
			return []string{arg, readScript(arg)}
		}
	}
	return nil
}

// readScript returns the text of a small, regular file, or "". Reading a pipe would take the script from the shell.
func readScript(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxScriptSize {
		return ""
	}
	text, _ := os.ReadFile(path)
	isCompiledProgram := bytes.IndexByte(text, 0) >= 0
	if isCompiledProgram {
		return ""
	}
	return string(text)
}
