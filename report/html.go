package report

import (
	"embed"
	"fmt"
	"html/template"
	"io"
	"iter"
	"slices"
	"strings"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/record"
)

// pageFiles holds a template for each of the two pages, and the parts that they share.
//
//go:embed pages
var pageFiles embed.FS

// These limits bound the size of a page, whatever the size of the job.
const (
	// maxPageIncidents is for the page of one run, and maxOverviewIncidents for each run on the page of many.
	maxPageIncidents     = 100
	maxOverviewIncidents = 3
	maxPageGPUs          = 64
	// A job with more GPUs than maxHealthyGPUs is shown without its healthy GPUs.
	maxHealthyGPUs = 16
)

// runSection is what a page shows of one run.
type runSection struct {
	Run *record.Run
	// Anchor is the id of the section. It is empty on the page of one run.
	Anchor string
	// End is the latest time in the run's record.
	End     time.Time
	Account Account
	// Useful, Lost and Rescued are the figures of the run's Account. Rescued is empty if no rescue has saved anything.
	Useful, Lost, Rescued string
	// Caveat says why Lost may be too low, or is empty.
	Caveat     string
	HasTrouble bool
	// WasUneventful means that the run has had no trouble and no warning, and has not met its time limit.
	WasUneventful bool
	Chart         chart
	// Incidents holds the latest incidents.
	Incidents []record.Incident
	// HiddenIncidents counts the earlier incidents, which are left out.
	HiddenIncidents int
}

func newRunSection(run *record.Run, maxIncidents int) runSection {
	account := NewAccount(run)
	hidden := max(len(run.Incidents)-maxIncidents, 0)
	hasTrouble := len(Trouble(run)) > 0
	return runSection{
		Run:             run,
		End:             lastRecordedTime(run),
		Account:         account,
		Useful:          account.formatShare(account.UsefulSeconds),
		Lost:            account.formatShare(account.LostSeconds),
		Rescued:         account.formatRescues(),
		Caveat:          account.caveat(),
		HasTrouble:      hasTrouble,
		WasUneventful:   !hasTrouble && len(run.Notices) == 0 && run.TimeLimit == "",
		Chart:           newChart(run),
		Incidents:       run.Incidents[hidden:],
		HiddenIncidents: hidden,
	}
}

// overview is what the page of many runs shows.
type overview struct {
	Sections []runSection
	// Count says how many runs there are, and Lost how much time they have lost together.
	Count, Lost string
	Culprits    []culpritRow
}

// culpritRow is a RepeatCulprit with the sections of the runs that blame it.
type culpritRow struct {
	RepeatCulprit
	Sections []runSection
}

// HTML writes a run as one page that needs no other file, and runs no script.
func HTML(w io.Writer, run *record.Run) error {
	return writePage(w, "run.html", newRunSection(run, maxPageIncidents))
}

// OverviewHTML is HTML for many runs. The page begins with an index, and with the nodes that keep being to blame.
func OverviewHTML(w io.Writer, runs []*record.Run) error {
	page := overview{Count: countRuns(runs)}
	var lostSeconds float64
	for i, run := range runs {
		section := newRunSection(run, maxOverviewIncidents)
		section.Anchor = fmt.Sprint("run-", i+1)
		page.Sections = append(page.Sections, section)
		lostSeconds += section.Account.LostSeconds
	}
	page.Lost = formatBriefly(lostSeconds)
	for _, culprit := range RepeatCulprits(runs) {
		row := culpritRow{RepeatCulprit: culprit}
		for _, index := range culprit.runIndexes {
			row.Sections = append(row.Sections, page.Sections[index])
		}
		page.Culprits = append(page.Culprits, row)
	}
	return writePage(w, "overview.html", page)
}

func writePage(w io.Writer, name string, data any) error {
	pages, err := template.New("").Funcs(template.FuncMap{
		"oneLine":         OneLine,
		"quote":           func(words []string) string { return Quote(words...) },
		"dateTime":        formatDateTime,
		"dateMinute":      formatDateMinute,
		"seconds":         formatSeconds,
		"briefly":         formatBriefly,
		"state":           formatState,
		"trouble":         describeTrouble,
		"jobOrPath":       jobOrPath,
		"shortName":       func(run *record.Run) string { return shorten(nameOrCommand(run), maxNameColumns) },
		"reportCommand":   reportCommand,
		"allocation":      allocationToShow,
		"describeAttempt": describeAttempt,
		"notesOnAttempt":  notesOnAttempt,
		"noticesToShow":   noticesToShow,
		"headline":        Headline,
		"incidentLines":   incidentLines,
		"callTree":        callTree,
		"gpusToShow":      gpusToShow,
	}).ParseFS(pageFiles, "pages/*.html")
	if err != nil {
		return err
	}
	return pages.ExecuteTemplate(w, name, data)
}

// incidentLines lets a page indent the rest of each line that is too long for the screen.
func incidentLines(incident record.Incident) iter.Seq[string] {
	return strings.Lines(Incident(incident, ""))
}

// gpusToShow returns all GPUs of a small job. Of a large job it returns the unhealthy GPUs, and then those whose
// verdict is unknown.
func gpusToShow(devices []gpu.GPU) []gpu.GPU {
	if len(devices) <= maxHealthyGPUs {
		return devices
	}
	isHealthy := func(device gpu.GPU) bool { return device.Verdict == probes.Healthy }
	devices = slices.DeleteFunc(slices.Clone(devices), isHealthy)
	slices.SortStableFunc(devices, func(a, b gpu.GPU) int {
		return strings.Compare(string(a.Verdict), string(b.Verdict)) // "unhealthy" sorts before "unknown".
	})
	return firstN(devices, maxPageGPUs)
}
