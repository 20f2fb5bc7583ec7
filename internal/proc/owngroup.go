package proc

import (
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// killsGroup matches "kill 0" and "pkill -g 0", with or without a signal, outside comments.
var killsGroup = lazy.Compile(`(?m)^[^#\n]*\bp?kill(?: +(?:-s +\w+|-[\w-]+))* +0\b`)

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
