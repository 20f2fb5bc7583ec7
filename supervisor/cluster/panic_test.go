package cluster

import (
	"context"
	"strings"
	"testing"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// brokenStation has a job that was never set up, so all that is asked of the job panics.
func brokenStation(t *testing.T) (s *NodeService, warnings chan string) {
	warnings = make(chan string, 16)
	guard.ReportPanics(func(message string) { warnings <- message })
	s = newStation(node.Config{}, true)
	r := newRun(1)
	r.job = new(node.Attempt)
	r.ctx = t.Context()
	s.install(r)
	return s, warnings
}

func TestPanicInACallCostsOnlyItsAnswer(t *testing.T) {
	s, warnings := brokenStation(t)
	request := Request{Attempt: 1, ID: 1}
	for name, call := range map[string]func() error{
		"Look":    func() error { return s.Look(request, new(Summary)) },
		"Collect": func() error { return s.Collect(request, new([]record.Collected)) },
		"Probe":   func() error { return s.Probe(request, new(host.Report)) },
	} {
		if call() == nil || !strings.Contains(<-warnings, "internal error") {
			t.Errorf("%s has not reported its panic", name)
		}
	}
	var pulse NodeStatus
	err := s.Pulse(request, &pulse)
	if err != nil || pulse.Attempt != 1 || !pulse.Unread {
		t.Errorf("the pulse is %+v, and its error %v", pulse, err)
	}
}

func TestLookThatPanicsOnOneNodeCannotEndTheJob(t *testing.T) {
	broken, _ := brokenStation(t)
	l := newLeader(Config{Role: Role{Peers: true, Size: 1}}, broken)
	l.attempt = &Attempt{Leader: l, number: 1}
	work := diagnose.NewRules().JudgeLook(l.attempt.Look(context.Background(), false)).Work
	if work.Activity != diagnose.ActivityUnknown {
		t.Errorf("the job counts as %v", work.Activity)
	}
}
