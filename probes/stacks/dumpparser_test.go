package stacks

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"stepwatch/launcher"
)

// wantSummaries has the summary of each file in testdata.
var wantSummaries = map[string]string{
	"gdb.txt": "0: [?? (libcuda.so.1) ncclAllReduce (collectives.cc:90) model::Net::prefill main] +1\n" +
		"1: [?? (libcuda.so.1) ncclAllReduce (collectives.cc:90) (anonymous namespace)::generate main] +0\n",
	"py-spy.txt": "0: [?? (libcuda.so.1) c10d::ProcessGroupNCCL::WorkNCCL::wait (libtorch_cuda.so) " +
		"barrier (distributed_c10d.py:4000) <module> (train.py:12)] +1\n" +
		"1: [load_shard (data.py:88) <module> (train.py:9)] +0\n",
	"faulthandler.txt": "1: [<module> (train.py:12)] +1\n" +
		"0: [save (train.py:7) <module> (train.py:11)] +0\n",
}

// summary has a line for each rank in a text: the rank, its main thread's frames and the count of its other threads.
func summary(text string) (lines string) {
	for _, p := range AssignRanks(Parse([]byte(text))) {
		lines += fmt.Sprintf("%d: %v +%d\n", p.Rank, p.MainThread().Frames, len(p.Threads)-1)
	}
	return lines
}

func readTestdata(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func eachLine(replacement string) func(string) string {
	return func(text string) string { return regexp.MustCompile(`(?m)^(.+)$`).ReplaceAllString(text, replacement) }
}

func wrapAt(width int) func(string) string {
	return func(text string) string {
		return regexp.MustCompile(fmt.Sprintf(`(.{%d})`, width)).ReplaceAllString(text, "$1\n")
	}
}

func inUTF16(order unicode.Endianness) func(string) string {
	return func(text string) string {
		encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		return encoded
	}
}

func TestParseSurvivesPasting(t *testing.T) {
	for way, paste := range map[string]func(string) string{
		"as it is":      func(s string) string { return s },
		"Windows":       func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") },
		"quoted":        eachLine("> $1"),
		"indented":      eachLine("    $1"),
		"padded":        eachLine("$1  "),
		"coloured":      eachLine("\x1b[32m$1\x1b[m"),
		"fenced":        func(s string) string { return "It hangs (again):\n```text\n" + s + "```\nThanks (really)" },
		"wrapped 66":    wrapAt(66),
		"wrapped 80":    wrapAt(80),
		"UTF-16LE":      inUTF16(unicode.LittleEndian),
		"UTF-16BE":      inUTF16(unicode.BigEndian),
		"Latin-1 prose": func(s string) string { return "Gr\xfc\xdfe\n" + s },
	} {
		for name, want := range wantSummaries {
			if got := summary(paste(readTestdata(t, name))); got != want {
				t.Errorf("%s, %s:\n got %swant %s", name, way, got, want)
			}
		}
	}
}

func TestHeadings(t *testing.T) {
	const stack = "\n#0  0x1 in f ()\n"
	for heading, want := range map[string]string{
		"Rank 3:":                              "3",
		"## rank #3 (the slow one, on node 7)": "3",
		"This is what gdb shows for rank=3:":   "3",
		"[RANK_3]":                             "3",
		"I am sure that rank 3 is not the one to blame here": "0",
		"rank 1 and rank 3": "0",
		"Frank 3":           "0",
	} {
		if got := summary(heading + stack); got != want+": [f] +0\n" {
			t.Errorf("%q gives %s", heading, got)
		}
	}
	got := summary(stack + stack + "Thread 7 (idle)\n    g (a.py:1)\n")
	if got != "0: [f] +0\n1: [f g (a.py:1)] +0\n" {
		t.Errorf("without headings: %s", got)
	}
}

func TestNumberFillsGapsAndJoinsViews(t *testing.T) {
	process := func(pid, rank int, frame Frame) Process {
		return Process{PID: pid, Rank: rank, Threads: []Thread{{Frames: []Frame{frame}}}}
	}
	native := Frame{Function: "read", Native: true}
	python := Frame{Function: "load"}
	got := ""
	for _, p := range AssignRanks([]Process{
		process(7, launcher.NoRank, native),
		process(7, 0, python),
		process(9, 0, native),
		process(0, launcher.NoRank, python),
	}) {
		got += fmt.Sprintf("rank %d pid %d %v; ", p.Rank, p.PID, p.MainThread().Frames)
	}
	if got != "rank 1 pid 7 [read]; rank 0 pid -2 [read load]; rank 2 pid -3 [load]; " {
		t.Errorf("got %s", got)
	}
}

func FuzzParse(f *testing.F) {
	for name := range wantSummaries {
		f.Add([]byte(readTestdata(f, name)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		ranks := map[int]bool{}
		for _, p := range AssignRanks(Parse(data)) {
			if p.Rank < 0 || ranks[p.Rank] || len(p.Threads) == 0 {
				t.Errorf("got %+v", p)
			}
			ranks[p.Rank] = true
		}
	})
}
