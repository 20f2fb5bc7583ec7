package report

import (
	"bytes"
	"flag"
	"fmt"
	"html"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

var pages = flag.String("pages", "", "keep the pages in this folder, to look at them")

const hostile = `</pre></title><img src=x onerror="document.title='pwned'"><script>1</script>` + "\x1b[2J"

// night is a run of 100 minutes: it starts for 2, trains for 48, hangs for 5, restarts for 5, and trains again.
func night(ranks int) *record.Run {
	at := func(minute int) time.Time { return time.Date(2026, 1, 1, 22, minute, 0, 0, time.UTC) }
	attempt := func(number, start, first, last, end int) record.Attempt {
		a := record.Attempt{Number: number, Started: at(start), FirstStep: at(first), LastStepAt: at(last), Ended: at(end)}
		for minute := first; minute <= last; minute++ {
			a.Steps = append(a.Steps, record.Mark{Time: at(minute), Step: int64(100*minute + minute%7*9)})
		}
		return a
	}
	frames := func(names ...string) (all []stacks.Frame) {
		for i, name := range append(names, "train", "main", "<module>") {
			all = append(all, stacks.Frame{Function: name, File: "/home/u/train.py", Line: 10 * (len(names) - i + 3), Native: strings.Contains(name, "::")})
		}
		return all
	}
	waiting := diagnose.Group{Waits: "all_reduce", Location: "train (train.py:30)", Frames: frames("c10d::Work::wait", "all_reduce"), Ranks: []int{0}}
	incident := record.Incident{
		Attempt: 1, Time: at(55), Trigger: "idle", QuietSeconds: 300, Step: new(int64(5009)), Action: record.ActionRestart, Reason: "restart 1 of 3",
		Output: []string{"step 5009: loss 2.31", hostile, strings.Repeat("x", 500)}, Phases: map[int]string{1: hostile},
	}
	for rank := range ranks {
		if rank > 1 {
			waiting.Ranks = append(waiting.Ranks, rank)
		}
		incident.GPUs = append(incident.GPUs, gpu.GPU{Host: fmt.Sprintf("gpu%03d", rank/8), Index: rank % 8, Name: "H100", Verdict: probes.Healthy})
	}
	incident.GPUs[1].Verdict, incident.GPUs[1].Findings = probes.Unknown, []probes.Finding{{Verdict: probes.Unknown, Message: "the GPU is too hot"}}
	incident.Diagnosis = diagnose.Diagnosis{Cause: diagnose.RankStuck, Culprits: []int{1}, Summary: "rank 1 never joined all_reduce #73001", Groups: []diagnose.Group{
		{Ranks: []int{1}, PIDs: []int{4411}, Hosts: []string{"gpu000"}, Location: "load_shard (train.py:40)", Frames: frames(hostile, "load_shard")}, waiting,
	}}
	return &record.Run{
		Command: []string{"torchrun", "train.py", hostile}, Host: "gpu000", Started: at(0), Ended: at(100), ExitCode: new(0),
		Attempts: []record.Attempt{attempt(1, 0, 2, 50, 55), attempt(2, 56, 60, 100, 100)}, Incidents: []record.Incident{incident},
	}
}

// inspector loads the page in a narrow frame, and writes down what the browser has made of it.
const inspector = `<iframe src="page.html" width="420" onload="
	const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
	document.body.textContent = 'FOUND ' + [
		page.querySelector('#lost').textContent,
		all('img, script, link').length + ' foreign elements',
		page.documentElement.scrollWidth <= page.documentElement.clientWidth ? 'fits' : 'overflows',
		all('#timeline rect').map(bar => bar.classList[0] + ' ' + Math.round(bar.getBBox().width / 10)),
		all('#rate polygon').length + ' curves',
		all('.branch > summary').map(title => title.textContent).join(' / '),
		getComputedStyle(page.querySelector('.culprit > summary')).color,
		page.body.innerText.includes('<script>1</script>\\x1b[2J') ? 'text' : 'no text',
	].join('; ') + ' END'"></iframe>`

func TestPageInABrowser(t *testing.T) {
	browser, err := exec.LookPath("chromium")
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatal("CI needs chromium")
	} else if err != nil || testing.Short() {
		t.Skip("SKIPPED: this needs chromium, and is not in the quick subset")
	}
	for ranks, tree := range map[int]string{2: "ranks 0-1 / rank 1: the culprit / rank 0", 1024: "ranks 0-1023 / rank 1: the culprit / ranks 0,2-1023"} {
		var page bytes.Buffer
		if err := HTML(&page, night(ranks)); err != nil || page.Len() > 20<<10 {
			t.Fatalf("%d bytes, and %v", page.Len(), err)
		}
		dir := t.TempDir()
		_ = os.WriteFile(filepath.Join(dir, "page.html"), page.Bytes(), 0o644)
		_ = os.WriteFile(filepath.Join(dir, "inspector.html"), []byte(inspector), 0o644)
		if *pages != "" {
			_ = os.WriteFile(filepath.Join(*pages, fmt.Sprint(ranks, ".html")), page.Bytes(), 0o644)
		}
		dom, err := exec.Command(browser, "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND",
			"--allow-file-access-from-files", "--user-data-dir="+filepath.Join(dir, "profile"), "--dump-dom", filepath.Join(dir, "inspector.html")).Output()
		want := "FOUND 10m0s (10%); 0 foreign elements; fits; start 2,train 48,hang 5,restart 1,restart 4,train 40; 2 curves; " + tree + "; rgb(214, 69, 69); text END"
		if got := html.UnescapeString(regexp.MustCompile(`FOUND .* END`).FindString(string(dom))); got != want {
			t.Errorf("with %d ranks (%v):\n got %s\nwant %s", ranks, err, got, want)
		}
	}
}
