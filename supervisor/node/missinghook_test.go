package node

import (
	"strings"
	"testing"
)

func TestInterpreterFlags(t *testing.T) {
	for line, want := range map[string]string{
		"python train.py -I":              "",
		"python -u -E train.py":           "uE",
		"python -Im torch.distributed -S": "I",
		"python -W ignore -Xdev -S t.py":  "S",
		"python -Wignore::ImportWarning":  "",
	} {
		if got := interpreterFlags(strings.Fields(line)); got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}
