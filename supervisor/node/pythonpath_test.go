package node

import (
	"os"
	"strings"
	"testing"
)

func TestScriptsWithADefaultForPythonPath(t *testing.T) {
	t.Chdir(t.TempDir())
	for script, want := range map[string]bool{
		`export PYTHONPATH=${PYTHONPATH:-src}`:                                          true,
		`export PYTHONPATH="${PYTHONPATH-"$PWD"}"`:                                      true,
		`: "${PYTHONPATH:=src}"`:                                                        true,
		`[ -z "$PYTHONPATH" ] && export PYTHONPATH=src`:                                 true,
		`export PYTHONPATH=src:${PYTHONPATH:-}`:                                         false,
		`export PYTHONPATH=src:${PYTHONPATH:-""}`:                                       false,
		`export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}`:                              false,
		`# export PYTHONPATH=${PYTHONPATH:-src}`:                                        false,
		`if [ -z "$PYTHONPATH" ]; then PYTHONPATH=a; else PYTHONPATH=a:$PYTHONPATH; fi`: false,
	} {
		if err := os.WriteFile("env.sh", []byte(script+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		commands := [][]string{{"bash", "-c", script}, {"bash", "-e", "env.sh"}, {"sh", "-c", ". env.sh; train"}}
		for _, command := range commands {
			if got := hasDefaultForPythonPath(command); got != want {
				t.Errorf("%q with %s: got %v, want %v", command, script, got, want)
			}
		}
	}
}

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
