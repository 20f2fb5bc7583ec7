package diagnose

import (
	"stepwatch/joblog"
	"stepwatch/launcher"
)

// ErrorLine is a failure that the job has printed, put on one line.
type ErrorLine struct {
	// Rank is the rank that printed the line, or launcher.NoRank if that is unknown.
	Rank int    `json:"rank"`
	Text string `json:"text,omitempty"`
	// The remaining fields are as in joblog.Error. Kind is empty in the evidence of versions that kept single lines.
	Kind        joblog.Kind        `json:"form,omitempty"`
	RayWorker   launcher.RayWorker `json:"ray_worker,omitzero"`
	RankIsLocal bool               `json:"rank_is_local,omitempty"`
	Location    string             `json:"exception_location,omitempty"`
}

// ErrorLineOf returns what the rules need of an error.
func ErrorLineOf(e joblog.Error) ErrorLine {
	return ErrorLine{
		Rank:        e.Rank,
		Text:        e.Text,
		Kind:        e.Kind,
		RayWorker:   e.RayWorker,
		RankIsLocal: e.RankIsLocal,
		Location:    e.Location,
	}
}

// isFatal reports whether the error has most likely ended its process.
func (l ErrorLine) isFatal() bool { return l.Kind == joblog.Fatal || l.Kind == joblog.Uncaught }

// isException reports whether the line is an exception or an abort, and not merely a message that a rule matches.
func (l ErrorLine) isException() bool {
	return l.isFatal() || l.Kind == joblog.Exception || l.isFromOldEvidence() && joblog.IsException(l.Text)
}

// isFromOldEvidence reports whether the line was stored by a version that kept single lines, and told no kinds.
func (l ErrorLine) isFromOldEvidence() bool { return l.Kind == "" }
