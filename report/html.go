package report

import (
	_ "embed" // The page's template is embedded.
	"html/template"
	"io"
	"slices"
	"strings"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/record"
)

//go:embed page.html
var pageTemplate string

// These limits bound the size of a page, whatever the size of the job.
const (
	maxPageIncidents = 100
	maxPageGPUs      = 64
	// A job with more GPUs than maxHealthyGPUs is shown without its healthy GPUs.
	maxHealthyGPUs = 16
)

// pageData is what page.html shows.
type pageData struct {
	Run *record.Run
	// End is the latest time in the run's record.
	End time.Time
	// Length is the time from the start of the run to End.
	Length string
	// Useful, Lost and Rescued are the figures of the run's Account. Rescued is empty if no rescue has saved anything.
	Useful, Lost, Rescued string
	// Caveat says why Lost may be too low, or is empty.
	Caveat string
	// WasUneventful means that the run has had no incident, relaunch or warning, and has not met its time limit.
	WasUneventful bool
	Chart         chart
	// Incidents holds the latest incidents.
	Incidents []record.Incident
	// HiddenIncidents counts the earlier incidents, which are left out.
	HiddenIncidents int
}

// HTML writes a run as one page that needs no other file, and runs no script.
func HTML(w io.Writer, run *record.Run) error {
	page, err := template.New("").Funcs(template.FuncMap{
		"oneLine":         OneLine,
		"quote":           func(words []string) string { return Quote(words...) },
		"dateTime":        formatDateTime,
		"describeAttempt": describeAttempt,
		"notesOnParts":    notesOnParts,
		"headline":        Headline,
		"incidentText":    func(incident record.Incident) string { return Incident(incident, "") },
		"callTree":        callTree,
		"gpusToShow":      gpusToShow,
	}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	end := lastRecordedTime(run)
	account := NewAccount(run)
	hidden := max(len(run.Incidents)-maxPageIncidents, 0)
	return page.Execute(w, pageData{
		Run:             run,
		End:             end,
		Length:          Duration(end.Sub(run.Started)),
		Useful:          account.formatShare(account.UsefulSeconds),
		Lost:            account.formatShare(account.LostSeconds),
		Rescued:         account.formatRescues(),
		Caveat:          account.caveat(),
		WasUneventful:   wasUneventful(run),
		Chart:           newChart(run),
		Incidents:       run.Incidents[hidden:],
		HiddenIncidents: hidden,
	})
}

func wasUneventful(run *record.Run) bool {
	hasRelaunched := slices.ContainsFunc(run.Attempts, func(attempt record.Attempt) bool {
		return len(attempt.Relaunches) > 0
	})
	return len(run.Incidents) == 0 && len(run.Notices) == 0 && run.TimeLimit == "" && !hasRelaunched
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
