package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
)

// The files of testdata/format1 were written by the first release. Later ones must read them: never edit them.
func withFormat1(t *testing.T) *home {
	h := light(t)
	must(t, os.CopyFS(h.path("stepwatch"), os.DirFS("testdata/format1")))
	return h.with("XDG_STATE_HOME=" + h.dir)
}

// holds checks that a JSON value has all that an older one had. It may have more keys.
func holds(t *testing.T, path string, got, want any) {
	t.Helper()
	switch want := want.(type) {
	case map[string]any:
		object, _ := got.(map[string]any)
		for key, value := range want {
			holds(t, path+"."+key, object[key], value)
		}
	case []any:
		list, _ := got.([]any)
		equal(t, "the length of "+path, len(list), len(want))
		for i := range min(len(list), len(want)) {
			holds(t, fmt.Sprint(path, "[", i, "]"), list[i], want[i])
		}
	default:
		equal(t, path, got, want)
	}
}

func TestFormat1IsRead(t *testing.T) {
	h := withFormat1(t)
	for name, args := range map[string][]string{"report": {"report", "--json", "stepwatch/run"}, "nodes": {"nodes", "--json"}} {
		var want any
		must(t, json.Unmarshal([]byte(h.read("stepwatch/"+name+".want.json")), &want))
		holds(t, name, decode[any](h.run(0, args...)), want)
	}
	h.run(0, "report", "--html", "page.html", "stepwatch/run")
	h.run(0, "status", "stepwatch/run")
}

func TestProtocol1IsUnderstood(t *testing.T) {
	h := withFormat1(t)
	j := h.run(1, "--dir", "run", "--max-restarts", "0", "python", "-c", `
import os, socket
s = socket.socket(socket.AF_UNIX); s.connect(os.environ["STEPWATCH_SOCKET"]); s.sendall(open("stepwatch/protocol.txt", "rb").read()); exit(1)`)
	matches(t, j.stderr.String(), `^stepwatch: the job crashed with exit code 1 after step 42 .*\n.*crash: rank 3 failed with KeyError: 7\n`)
}

func TestFlagsAndExitCodesStay(t *testing.T) {
	h := light(t)
	for command, flags := range map[string]string{
		"run": `timeout startup-timeout busy-timeout per-rank max-restarts backoff kill-after reap-timeout save-timeout observe probe-timeout
			progress-regex progress-file checkpoint no-inject no-capture dir collect on-incident metrics-listen metrics-file verbose
			check cordon cordon-for max-cordons on-cordon node-name job-id nodes node-rank leader`,
		"beat": "step phase phase-timeout", "status": "json watch", "dump": "json all pid", "report": "json html", "analyze": "json",
		"probe": "json check probe-timeout", "nodes": "json exclude-list", "doctor": "json python", "restart": "", "demo": "", "completion": "",
	} {
		help := h.run(0, command, "--help").stdout.String()
		for flag := range strings.FieldsSeq(flags) {
			matches(t, help, `(?m)^  --`+flag+` `)
		}
	}
	for code, line := range map[int]string{
		0: "true", 1: "probe --check false", 2: "probe --check no-such", 75: "--check false true", 124: "--timeout 1 --max-restarts 0 sleep 600",
		125: "--no-such true", 126: "/etc/passwd", 127: "no-such",
	} {
		h.run(code, words(line)...)
	}
}
