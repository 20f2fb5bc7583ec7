package node

import (
	"os"
	"slices"
	"strings"
	"testing"
)

func TestScriptsDefaultForPythonPath(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("HOME", "/home/me")
	const unknown, emptyEntry = "unknown", "an empty entry"
	for _, test := range []struct{ script, want string }{
		{`export PYTHONPATH=${PYTHONPATH:-src}`, "src"},
		{`export PYTHONPATH="${PYTHONPATH-"$PWD"}"`, dir},
		{`export PYTHONPATH=${PYTHONPATH:-$(pwd)/src:${HOME}/lib}:more`, dir + "/src:/home/me/lib"},
		{`: "${PYTHONPATH:=src}"`, "src"},
		{`cd code; export PYTHONPATH=${PYTHONPATH:-$PWD}`, unknown},
		{`HOME=/other; export PYTHONPATH=${PYTHONPATH:-$HOME}`, unknown},
		{`export PYTHONPATH=${PYTHONPATH:-$NOT_SET/src}`, unknown},
		{`export PYTHONPATH=${PYTHONPATH:-$(dirname "$0")}`, unknown},
		{`export PYTHONPATH=${PYTHONPATH:-~/src}`, unknown},
		{`PYTHONPATH=${PYTHONPATH:-a} one; PYTHONPATH=${PYTHONPATH:-b} two`, unknown},
		{`[ -z "$PYTHONPATH" ] && export PYTHONPATH=src`, unknown},
		{`if [ "x$PYTHONPATH" = x ]; then export PYTHONPATH=src; fi`, unknown},
		{`[[ ! -v PYTHONPATH ]] && export PYTHONPATH=src`, unknown},
		{`export PYTHONPATH=$PYTHONPATH:/opt/lib`, emptyEntry},
		{`export PYTHONPATH="${PYTHONPATH}:/opt/lib"`, emptyEntry},
		{`PYTHONPATH=/opt/lib:"$PYTHONPATH" python train.py`, emptyEntry},
		{`export PYTHONPATH=src:${PYTHONPATH:-}`, emptyEntry},
		{`export PYTHONPATH=${PYTHONPATH:-""}:src`, emptyEntry},
		{`export PYTHONPATH=${PYTHONPATH:+${PYTHONPATH}:}src`, ""},
		{`export PYTHONPATH=$PYTHONPATH`, ""},
		{`[ -n "$PYTHONPATH" ] && cat warning.txt`, ""},
		{`export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}`, ""},
		{`# export PYTHONPATH=${PYTHONPATH:-src}`, ""},
		{`echo "PYTHONPATH=${PYTHONPATH:-unset}"`, ""},
		{`if [ -z "$PYTHONPATH" ]; then PYTHONPATH=a; else PYTHONPATH=a:$PYTHONPATH; fi`, ""},
	} {
		if err := os.WriteFile("env.sh", []byte(test.script+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		commands := [][]string{{"bash", "-c", test.script}, {"bash", "-e", "env.sh"}, {"sh", "-c", ". $ROOT/env.sh"}}
		for _, command := range commands {
			entries, isKnown := defaultPythonPath(readScripts(command))
			got := strings.Join(entries, ":")
			if slices.Equal(entries, []string{""}) {
				got = emptyEntry
			}
			if !isKnown {
				got = unknown
			}
			if got != test.want {
				t.Errorf("%q with %s: got %q, want %q", command, test.script, got, test.want)
			}
		}
	}
}
