package stacks

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"
)

var parsed = map[string]string{
	"gdb.txt": `0: [?? (libcuda.so.1) ncclAllReduce (collectives.cc:90) model::Net::prefill main] +1
1: [?? (libcuda.so.1) ncclAllReduce (collectives.cc:90) (anonymous namespace)::generate main] +0
`,
	"py-spy.txt": `0: [?? (libcuda.so.1) c10d::ProcessGroupNCCL::WorkNCCL::wait (libtorch_cuda.so) barrier (distributed_c10d.py:4000) <module> (train.py:12)] +1
1: [load_shard (data.py:88) <module> (train.py:9)] +0
`,
	"faulthandler.txt": `1: [<module> (train.py:12)] +1
0: [save (train.py:7) <module> (train.py:11)] +0
`,
}

func summary(text string) (lines string) {
	for _, p := range Number(Parse([]byte(text))) {
		lines += fmt.Sprintf("%d: %v +%d\n", p.Rank, p.Main().Frames, len(p.Threads)-1)
	}
	return lines
}

func sample(t testing.TB, name string) string {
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
		return regexp.MustCompile(fmt.Sprintf(`(.{%d})`, width)).ReplaceAllStringFunc(text, func(s string) string { return s + "\n" })
	}
}

func TestParseSurvivesPasting(t *testing.T) {
	for way, paste := range map[string]func(string) string{
		"as it is":   func(s string) string { return s },
		"Windows":    func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") },
		"quoted":     eachLine("> $1"),
		"indented":   eachLine("    $1"),
		"padded":     eachLine("$1  "),
		"coloured":   eachLine("\x1b[32m$1\x1b[m"),
		"fenced":     func(s string) string { return "It hangs (again):\n```text\n" + s + "```\nThanks (really)" },
		"wrapped 66": wrapAt(66),
		"wrapped 80": wrapAt(80),
		"UTF-16": func(s string) string {
			var encoded []byte
			for _, unit := range utf16.Encode([]rune("\ufeff" + s)) {
				encoded = append(encoded, byte(unit), byte(unit>>8))
			}
			return string(encoded)
		},
	} {
		for name, want := range parsed {
			if got := summary(paste(sample(t, name))); got != want {
				t.Errorf("%s, %s:\n got %swant %s", name, way, got, want)
			}
		}
	}
}

func TestHeadings(t *testing.T) {
	const stack = "\n#0  0x1 in f ()\n"
	for heading, want := range map[string]string{
		"Rank 3:": "3", "## rank #3 (the slow one, on node 7)": "3", "This is what gdb shows for rank=3:": "3", "[RANK_3]": "3",
		"I am sure that rank 3 is not the one to blame here": "0", "rank 1 and rank 3": "0", "Frank 3": "0",
	} {
		if got := summary(heading + stack); got != want+": [f] +0\n" {
			t.Errorf("%q gives %s", heading, got)
		}
	}
	if got := summary(stack + stack + "Thread 7 (idle)\n    g (a.py:1)\n"); got != "0: [f] +0\n1: [f g (a.py:1)] +0\n" {
		t.Errorf("without headings: %s", got)
	}
}

func FuzzParse(f *testing.F) {
	for name := range parsed {
		f.Add([]byte(sample(f, name)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		ranks := map[int]bool{}
		for _, p := range Number(Parse(data)) {
			if p.Rank < 0 || ranks[p.Rank] || len(p.Threads) == 0 {
				t.Errorf("got %+v", p)
			}
			ranks[p.Rank] = true
		}
	})
}
