package diagnose

import (
	"testing"
	"time"

	"stepwatch/probes"
)

func TestJudgeEnding(t *testing.T) {
	// failed is a node whose only rank has failed at some second of the node's own clock.
	failed := func(name string, rank int, second int64) NodeEnding {
		exits := []RankExit{{Rank: rank, PID: 7, Error: "KeyError: 1", Time: time.Unix(second, 0)}}
		exit := &ExitEvidence{Sample: Sample{RankExits: exits}, Code: 1}
		return NodeEnding{Name: name, Exit: exit, Failed: true, ExitedAt: time.Unix(100, 0)}
	}
	const (
		blamesA = "crash [0] on a: a: rank 0 failed with KeyError: 1"
		blamesB = "crash [1] on b: b: rank 1 failed with KeyError: 1"
	)
	killedAt := func(second int64) func(*NodeEnding) {
		return func(b *NodeEnding) { *b = NodeEnding{Name: "b", FirstToFail: true, LastHeard: time.Unix(second, 0)} }
	}
	// Node a fails at second 20 and node b at second 10, unless a case changes node b.
	for _, c := range []struct {
		name    string
		changeB func(*NodeEnding)
		want    string
	}{
		{"the earlier failure", func(*NodeEnding) {}, blamesB},
		{"a clock that is behind", func(b *NodeEnding) { b.ClockSkew = time.Minute }, blamesA},
		{"a node with only the launcher", func(b *NodeEnding) { b.LauncherOnly = true }, blamesA},
		{"a node that has not failed", func(b *NodeEnding) { b.Failed = false }, blamesA},
		{
			"a node killed first", killedAt(10),
			"node-lost [] on b: stepwatch was killed on b, which has ended the ranks there",
		},
		{"a node killed later", killedAt(30), blamesA},
		{
			"a silent node", func(b *NodeEnding) { b.SilentWithOpenConnection = true },
			"node-lost [] on b: no answer from b",
		},
		{
			"a fault of the hardware",
			func(b *NodeEnding) { b.FatalFault = probes.Fault{Message: "lost"} },
			"crash [1] on b transient: b: rank 1 failed with KeyError: 1",
		},
	} {
		ending := Ending{Nodes: []NodeEnding{failed("a", 0, 20), failed("b", 1, 10)}, ManyNodes: true}
		c.changeB(&ending.Nodes[1])
		if got := describe(NewRules().JudgeEnding(ending).Diagnosis); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
	}

	alone := Ending{Nodes: []NodeEnding{failed("a", 0, 20)}}
	if got := describe(NewRules().JudgeEnding(alone).Diagnosis); got != "crash [0]: rank 0 failed with KeyError: 1" {
		t.Errorf("one node gives %s", got)
	}
	if got := describe(alone.JudgeWithoutRules().Diagnosis); got != "crash []: the job ended with exit code 1" {
		t.Errorf("the fallback gives %s", got)
	}
	if got := NewRules().JudgeEnding(Ending{}).Diagnosis.Cause; got != "" {
		t.Errorf("an ending without nodes has the cause %s", got)
	}
}
