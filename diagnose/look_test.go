package diagnose

import (
	"strings"
	"testing"
)

// idleNode is a node with one idle rank of a job of two ranks.
func idleNode(name string, rank int, stack string) NodeLook {
	sample := job(stack).withSizes(2, 1)
	sample.Processes[0].Rank = rank
	return NodeLook{Name: name, Answered: true, Sample: sample, Work: Work{Activity: Idle}}
}

func TestJudgeLook(t *testing.T) {
	absent := func(absence Absence) func(*NodeLook) {
		return func(b *NodeLook) { *b = NodeLook{Name: "b", Absence: absence} }
	}
	const blamesB = "rank-stuck [1] on b: rank 1 never joined MPI_Allreduce"
	// Rank 0 on node a waits for rank 1 on node b, which sleeps, unless a case changes node b.
	for _, c := range []struct {
		name          string
		changeB       func(*NodeLook)
		wantActivity  Activity
		wantDiagnosis string
	}{
		{"both nodes are idle", func(*NodeLook) {}, Idle, blamesB},
		{"one node works", func(b *NodeLook) { b.Work.Activity = Working }, Working, blamesB},
		{"a first sample", func(b *NodeLook) { b.Work = Work{} }, ActivityUnknown, blamesB},
		{"progress is unread", func(b *NodeLook) { b.ProgressUnread = true }, ActivityUnknown, blamesB},
		{"stacks are unread", func(b *NodeLook) { b.Sample.Processes[0].ReaderError = "crashed" }, Working, blamesB},
		{"a debugger", func(b *NodeLook) { b.Sample.Processes[0].State = "t" }, Suspended, blamesB},
		{"blocked output", func(b *NodeLook) { b.Sample.OutputBlocked = true }, WaitingForUser, "output-blocked"},
		{"a late answer", absent(""), ActivityUnknown, "collective-hang [] unseen-ranks:"},
		{"a silent node", absent(NodeSilent), Idle, "node-lost [1] on b: no answer from b (rank 1)"},
		{"a node that has exited", absent(NodeExited), Idle, "node-lost [1] on b: no answer from b (rank 1)"},
		{"a killed node", absent(NodeKilled), Idle, "node-lost [1] on b proven: stepwatch was killed on b"},
		{
			"a node whose rank has failed",
			func(b *NodeLook) {
				exits := []RankExit{{Rank: 1, PID: 100, Status: "SIGSEGV"}}
				*b = NodeLook{Name: "b", Absence: NodeFinished, Sample: Sample{RankExits: exits}}
			},
			Idle,
			"rank-died [1] on b proven: rank 1 died with SIGSEGV; rank 0 waits in MPI_Allreduce",
		},
	} {
		look := Look{Nodes: []NodeLook{idleNode("a", 0, allreduce), idleNode("b", 1, asleep)}, ManyNodes: true}
		c.changeB(&look.Nodes[1])
		judgement := NewRules().JudgeLook(look)
		if got := judgement.Work.Activity; got != c.wantActivity {
			t.Errorf("%s: the job is %v, want %v", c.name, got, c.wantActivity)
		}
		if got := describe(judgement.Diagnosis); !strings.HasPrefix(got, c.wantDiagnosis) {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.wantDiagnosis)
		}
		for _, p := range judgement.Processes {
			if p.PID != 100 {
				t.Errorf("%s: a kept process has the pid %d", c.name, p.PID)
			}
		}
	}
}

func TestAnUnknownActivityNamesTheNodeThatCouldNotTell(t *testing.T) {
	for want, b := range map[string]NodeLook{
		"b: the node has not answered":            {Name: "b"},
		"b: the job's progress could not be read": {Name: "b", Answered: true, ProgressUnread: true},
		"": {Name: "b", Answered: true},
	} {
		look := Look{Nodes: []NodeLook{idleNode("a", 0, allreduce), b}, ManyNodes: true}
		if work := NewRules().JudgeLook(look).Work; work.Activity != ActivityUnknown || work.Reason != want {
			t.Errorf("got %+v, want the reason %q", work, want)
		}
	}
}

func TestJudgeLookWithRanksOutOfSight(t *testing.T) {
	waiting := []NodeLook{idleNode("a", 0, allreduce)}
	for name, c := range map[string]struct {
		look Look
		want Activity
	}{
		"the other rank may be working": {Look{Nodes: waiting}, Working},
		"the other rank has ended":      {Look{Nodes: waiting, LeaderExited: true}, Idle},
		"there is no node at all":       {Look{}, ActivityUnknown},
	} {
		if got := NewRules().JudgeLook(c.look).Work.Activity; got != c.want {
			t.Errorf("%s: the job is %v, want %v", name, got, c.want)
		}
	}
}
