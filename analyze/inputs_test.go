package analyze

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func gzipped(text string) string {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	_, _ = writer.Write([]byte(text))
	_ = writer.Close()
	return packed.String()
}

func TestALogAsPeopleSaveIt(t *testing.T) {
	text := someSteps + failing(0, lostPeer) + failing(2, "KeyError: 1")
	const want = "crash [2]: rank 2 failed with KeyError: 1; the exception was raised in load (data.py:5)...line 17"
	checkCases(t, []testCase{
		{"on Windows", want, log("\ufeff", strings.ReplaceAll(text, "\n", "\r\n"))},
		{"in UTF-16", want, log(inUTF16(unicode.LittleEndian)(text))},
		{"compressed", want, log(gzipped(text))},
		{"compressed, and cut short", want, log(gzipped(text)[:len(gzipped(text))-4])},
		{"quoted", want, log(labelled("> ", text))},
		{"without the last line end", want, log(strings.TrimSpace(text))},
		{"after a hole", want, log(strings.Repeat("\x00", 9999), text)},
		{
			"with many prefixes", want,
			log(labelled("job-1 | 2026-01-02T10:00:00Z \x1b[36m(Worker pid=7)\x1b[0m ", text)),
		},
	})
}

func TestAFolderIsReadWithAllBelowIt(t *testing.T) {
	paths := writeFiles(t,
		"notes.txt", "nothing", "node1/out.log", failing(2, "KeyError: 1"), "model.dat", "\x00\x01",
		"data.pkl", "\x80\x02].", "train.py", "ValueError: in a comment", ".git/log", "OSError: 1",
	)
	result, err := Files(builtinRules, []string{filepath.Dir(paths[0]), paths[1]})
	got := describe(result.Incident)
	if err != nil || result.Headline != "one log" || !strings.HasPrefix(got, "crash [2]") ||
		!strings.Contains(got, "notes.txt") {
		t.Errorf("got %v, %s: %s", err, result.Headline, got)
	}
}

func TestWhatIsRefused(t *testing.T) {
	dump := recorders([]map[string]any{})[1]
	pickle := func(instructions string) []string { return []string{"trace_0", "\x80\x02" + instructions} }
	for want, files := range map[string][]string{
		"expected a job's log with errors or steps": log("it hangs\n"),
		"cannot find a stack, an error or a step":   log(""),
		"its stacks could not be read":              log("ptrace: Operation not permitted.\n"),
		"line 2 is larger than 32 MiB":              log("a\n", strings.Repeat("x", maxWholeBytes+1)),
		"it is larger than 32 MiB":                  pickle(strings.Repeat("N", maxWholeBytes)),
		"nested more than 10 levels":                pickle(strings.Repeat("]", 99) + strings.Repeat("a", 98) + "."),
		"exceeded max depth":                        {"trace_0", `{"entries":` + strings.Repeat("[", 99999)},
		"names a class or a function":               pickle("cos\nsystem\nX\x02\x00\x00\x00id\x85R."),
		"damaged or cut short":                      pickle("X\xff\xff\xff\x7fa."),
		"it is not a flight recorder dump":          pickle("]."),
		"end its name with the rank":                {"trace.json", dump},
		"both flight recorder dumps of rank 0":      {"a/trace_0", dump, "b/trace_0", dump},
	} {
		if _, err := Files(builtinRules, writeFiles(t, files...)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// The middle of a huge log is skimmed. A new error there is still found, and so are the lines of each rank.
func TestAHugeLog(t *testing.T) {
	if testing.Short() {
		t.Skip("it reads 50 MiB")
	}
	const line = "a line of no interest, which is long so that this test has fewer lines to read: "
	filler := func(mebibytes int) string { return strings.Repeat(strings.Repeat(line, 8)+"\n", mebibytes<<20/641) }
	start := strings.Repeat("\n", fullyReadStart) + filler(1)
	incident := explain(t, log(start, timeout("ALLREDUCE", 7, 1, 0), filler(1), timeout("ALLREDUCE", 7, 1, 2),
		"srun: error: gpu07: task 0: Aborted\n", filler(6))...)
	got := describe(incident)
	if !strings.HasPrefix(got, "rank-stuck [1]") ||
		!strings.Contains(got, fmt.Sprint("line ", strings.Count(start, "\n")+1)) {
		t.Errorf("got %s", got)
	}
}

func TestBlankLinesTakeNoMemory(t *testing.T) {
	paths := writeFiles(t, log(strings.Repeat("\n", 8<<20), "KeyError: 1\n")...)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := Files(builtinRules, paths)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; err != nil || allocated > 4<<20 {
		t.Errorf("got %v, after allocating %d bytes", err, allocated)
	}
}

func FuzzFiles(f *testing.F) {
	for name := range wantSummaries {
		f.Add([]byte(readTestdata(f, name)))
	}
	f.Add([]byte(failing(0, lostPeer) + timeout("ALLREDUCE", 7, 1, 1, 2) +
		status(3, "0", 6, 6) + tableRow(9, -6) + fallenGPU))
	f.Add([]byte("Ranks 0-2:\nProcess 7: python\nParent Process 6: x\n" + inWorkerLoop +
		"PID 8 - process\nTID 8:\n#0  0x1 f\n" +
		"frame #0: f() + 0x1 (0x2 in a.so)\n(C) File \"a.c\", line 1, in f (a.so)\n  cause    lock: rank 1 waits\n"))
	f.Add([]byte(recorders([]map[string]any{entry("0", "nccl:all_reduce", 7, "scheduled"),
		transfer("nccl:send 0->1", "")})[1]))
	f.Add([]byte(`[{"pid": 8, "os_thread_id": 8, "frames": [{"name": "f", "filename": "a.py", "line": 5}]}]`))
	f.Fuzz(func(t *testing.T, data []byte) {
		result, err := Files(builtinRules, writeFiles(t, "trace_1", string(data)))
		isOwnJSON := incidentJSON().Match(bytes.TrimPrefix(data, []byte("\ufeff")))
		if err == nil && !isOwnJSON && (result.Incident.Cause == "" || result.Incident.Culprits == nil) {
			t.Errorf("got %+v", result.Incident)
		}
	})
}
