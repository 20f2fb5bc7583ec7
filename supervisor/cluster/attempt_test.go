package cluster

import (
	"testing"

	"stepwatch/internal/optional"
	"stepwatch/supervisor/node"
)

func TestOriginOfAJobOnSeveralNodes(t *testing.T) {
	const source = node.StepSource(2)
	var unknown optional.Value[int64]
	step0 := optional.FromPointer(new(int64(0)))
	step40 := optional.FromPointer(new(int64(40)))

	fresh := node.ProgressReport{Source: source, Origin: step0}
	resumed := node.ProgressReport{Source: source, Origin: step40}
	unsure := node.ProgressReport{Source: source}
	unsureOfWeakerSource := node.ProgressReport{Source: source - 1}
	withoutSteps := node.ProgressReport{}

	cases := []struct {
		name  string
		nodes []node.ProgressReport
		want  optional.Value[int64]
	}{
		{"all nodes start afresh", []node.ProgressReport{fresh, fresh}, step0},
		{"only one node loads the checkpoint", []node.ProgressReport{fresh, resumed}, step40},
		{"a later node may have resumed", []node.ProgressReport{fresh, unsure}, unknown},
		{"an earlier node may have resumed", []node.ProgressReport{unsure, fresh}, unknown},
		{"a known resume outweighs a doubt", []node.ProgressReport{resumed, unsure}, step40},
		{"a weaker source raises no doubt", []node.ProgressReport{fresh, unsureOfWeakerSource}, step0},
		{"a node without steps raises no doubt", []node.ProgressReport{fresh, withoutSteps}, step0},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			leader := newLeader(Config{}, newStation(node.Config{}, true))
			for _, progress := range c.nodes {
				agent := new(member)
				agent.pulse.ProgressReport = progress
				leader.members = append(leader.members, agent)
			}
			attempt := &Attempt{Leader: leader, number: 1, local: newRun(1), source: source}

			got := optional.FromPointer(attempt.Poll().Origin)
			if got != c.want {
				t.Errorf("the origin is %+v, want %+v", got, c.want)
			}
		})
	}
}
