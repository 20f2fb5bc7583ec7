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
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/record"
)

var pagesDir = flag.String("pages", "", "keep the pages in this folder, to look at them")

func renderPage(t *testing.T, run *record.Run) string {
	t.Helper()
	var page bytes.Buffer
	if err := HTML(&page, run); err != nil {
		t.Fatal(err)
	}
	return page.String()
}

func TestPageOfALargeJobIsSmallAndEscaped(t *testing.T) {
	page := renderPage(t, runWithOneHang(1024))
	if len(page) > 20<<10 {
		t.Errorf("the page has %d bytes", len(page))
	}
	if strings.Contains(page, "<script") || strings.Contains(page, "\x1b") {
		t.Error("the job's text is not escaped")
	}
	wantParts(t, page, "attempt 1: hang, 5m0s", "rank 1: the culprit", "ranks 0,2-1023", "the GPU is too hot")
}

func TestPageOfAnEmptyRun(t *testing.T) {
	wantParts(t, renderPage(t, &record.Run{State: record.Starting}), "0s (0%)", "Nothing has gone wrong so far.")
	wantParts(t, renderPage(t, &record.Run{State: record.Finished}), "Nothing went wrong.")
}

// inspectorPage loads a page in a narrow frame, and writes down what the browser has made of the page. The verb is
// for further expressions, whose values are written down too.
const inspectorPage = `<iframe src="page.html" width="420" onload="
	const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
	document.body.textContent = 'FOUND ' + [
		all('img, script, link').length + ' foreign elements',
		page.documentElement.scrollWidth <= page.documentElement.clientWidth ? 'fits' : 'overflows',
		page.body.innerText.includes('<script>1</script>\\x1b[2J') ? 'text' : 'no text',
		%s
	].join('; ') + ' END'"></iframe>`

// wantInBrowser checks that a page fits a narrow screen, shows markup as text, and has the wanted values.
func wantInBrowser(t *testing.T, name, page, expressions, wantValues string) {
	t.Helper()
	browser, err := exec.LookPath("chromium")
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatal("CI needs chromium")
	}
	if err != nil || testing.Short() {
		t.Skip("SKIPPED: this needs chromium, and is not in the quick subset")
	}
	dir := t.TempDir()
	_ = os.WriteFile(filepath.Join(dir, "page.html"), []byte(page), 0o644)
	_ = os.WriteFile(filepath.Join(dir, "inspector.html"), fmt.Appendf(nil, inspectorPage, expressions), 0o644)
	if *pagesDir != "" {
		_ = os.WriteFile(filepath.Join(*pagesDir, name+".html"), []byte(page), 0o644)
	}
	dom, err := exec.Command(browser,
		"--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking",
		"--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files",
		"--user-data-dir="+filepath.Join(dir, "profile"), "--dump-dom", filepath.Join(dir, "inspector.html"),
	).Output()

	got := html.UnescapeString(regexp.MustCompile(`FOUND .* END`).FindString(string(dom)))
	if want := "FOUND 0 foreign elements; fits; text; " + wantValues + " END"; got != want {
		t.Errorf("the page %s (%v):\n got %s\nwant %s", name, err, got, want)
	}
}

func TestPageInABrowser(t *testing.T) {
	const expressions = `
		page.querySelector('.lost').textContent,
		all('.timeline rect').map(bar => bar.classList[0] + ' ' + Math.round(bar.getBBox().width / 10)),
		all('.rate polygon').length + ' curves',
		all('.branch > summary').map(title => title.textContent).join(' / '),
		getComputedStyle(page.querySelector('.culprit > summary')).color,`
	for ranks, wantTree := range map[int]string{
		2:    "ranks 0-1 / rank 1: the culprit / rank 0",
		1024: "ranks 0-1023 / rank 1: the culprit / ranks 0,2-1023",
	} {
		want := "10m0s (10%); start 2,train 48,hang 5,restart 1,restart 4,train 40; 2 curves; " + wantTree +
			"; rgb(214, 69, 69)"
		wantInBrowser(t, fmt.Sprint(ranks), renderPage(t, runWithOneHang(ranks)), expressions, want)
	}
}

func TestOverviewInABrowser(t *testing.T) {
	withMarkup := slowRun("7", textWithMarkup)
	withMarkup.Nodes = []string{textWithMarkup}
	withMarkup.Attempts[0].Slowdowns[0].Summary = textWithMarkup
	var page strings.Builder
	if err := OverviewHTML(&page, append(nightOfRuns(), withMarkup)); err != nil {
		t.Fatal(err)
	}
	const expressions = `
		...['#culprits a', '#runs a'].map(links => all(links).map(link =>
			page.querySelector(link.hash + ' h2').textContent.split(':')[0])),
		all('#runs .trouble').length + ' with trouble',
		all('.rate .slow').length + ' bands',`
	want := "Job 48213_12,Job 48211; Job 48213_12,Job 48212,Job 48211,Run '/scratch/u/my experiment',Job 7; " +
		"4 with trouble; 2 bands"
	wantInBrowser(t, "overview", page.String(), expressions, want)
}

func TestPageOfTroubleWithoutAnIncident(t *testing.T) {
	relaunched := trainedBetween(1, 0, 1, 51)
	relaunched.Relaunches = []record.Relaunch{{Time: atMinute(52)}}
	relaunched.Steps = append(relaunched.Steps, record.StepAt{Time: atMinute(53), Step: 1})
	for want, run := range map[string]*record.Run{
		"their last step was 5000":            {Attempts: []record.Attempt{relaunched}},
		"more steps may have been done again": {Attempts: []record.Attempt{relaunched}},
		"the loss is NaN":                     {Notices: []record.Event{{Message: "the loss is NaN"}}},
		"the limit has ended the run":         {TimeLimit: "the limit has ended the run"},
	} {
		page := renderPage(t, run)
		wantParts(t, page, want)
		if strings.Contains(page, "Nothing went wrong") {
			t.Errorf("the page says %q, and also that nothing went wrong", want)
		}
	}
}

func TestABurstOfStepsDoesNotFlattenTheChart(t *testing.T) {
	run := healthyRun("5", "")
	steps := run.Attempts[0].Steps
	burst := record.StepAt{Time: steps[0].Time.Add(time.Second), Step: steps[0].Step + 50}
	want := newChart(run).PeakRate
	run.Attempts[0].Steps = slices.Insert(steps, 1, burst)
	wantText(t, newChart(run).PeakRate, want)
}
