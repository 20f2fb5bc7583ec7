package proc

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// maxScriptSize bounds what is read of a wrapper script.
const maxScriptSize = 1 << 20

var (
	shells = []string{"sh", "bash", "dash", "zsh", "ksh"}
	// killsGroup matches "kill 0" and "pkill -g 0", with or without a signal, outside comments.
	killsGroup = lazy.Compile(`(?m)^[^#\n]*\bp?kill(?: +(?:-s +\w+|-[\w-]+))* +0\b`)
)

// needsOwnGroup reports whether the keeper must start a command outside the supervisor's process group.
//
// A wrapper script with "trap 'kill 0' EXIT" kills its whole group as it ends. Without stepwatch that does
// no harm, since the work is over. But a restart needs the batch script that has called us, and the tee that
// takes our output, to survive. We cannot move a running process to another group, so we decide beforehand
// from the script's text.
func needsOwnGroup(argv []string) bool {
	return slices.ContainsFunc(scriptsOf(argv), func(script string) bool {
		return strings.Contains(script, "trap") && killsGroup.Matches(script)
	})
}

// scriptsOf returns the texts that a shell will run for a command.
func scriptsOf(argv []string) (scripts []string) {
	shell := slices.IndexFunc(argv, func(arg string) bool { return slices.Contains(shells, filepath.Base(arg)) })
	if shell < 0 {
		return []string{readScript(lookPath(argv[0]))}
	}
	for _, arg := range argv[shell+1:] {
		if !strings.HasPrefix(arg, "-") {
			return []string{arg, readScript(arg)} // the first is for "sh -c"
		}
	}
	return nil
}

// readScript returns the text of a small, regular file. Reading a pipe would take the script from the shell.
func readScript(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxScriptSize {
		return ""
	}
	text, _ := os.ReadFile(path)
	if bytes.IndexByte(text, 0) >= 0 { // a compiled program
		return ""
	}
	return string(text)
}
