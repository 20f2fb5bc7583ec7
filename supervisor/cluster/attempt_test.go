package cluster

import (
	"testing"

	"stepwatch/probes"
	"stepwatch/supervisor/node"
)

func TestOriginOfAJobOnSeveralNodes(t *testing.T) {
	const source = node.Source(2)
	var unknown probes.Optional[int64]
	step0 := probes.Maybe(new(int64(0)))
	step40 := probes.Maybe(new(int64(40)))

	fresh := node.Progress{Source: source, Origin: step0}
	resumed := node.Progress{Source: source, Origin: step40}
	unsure := node.Progress{Source: source}
	unsureOfWeakerSource := node.Progress{Source: source - 1}
	withoutSteps := node.Progress{}

	cases := []struct {
		name  string
		nodes []node.Progress
		want  probes.Optional[int64]
	}{
		{"all nodes start afresh", []node.Progress{fresh, fresh}, step0},
		{"only one node loads the checkpoint", []node.Progress{fresh, resumed}, step40},
		{"a later node may have resumed", []node.Progress{fresh, unsure}, unknown},
		{"an earlier node may have resumed", []node.Progress{unsure, fresh}, unknown},
		{"a known resume outweighs a doubt", []node.Progress{resumed, unsure}, step40},
		{"a weaker source raises no doubt", []node.Progress{fresh, unsureOfWeakerSource}, step0},
		{"a node without steps raises no doubt", []node.Progress{fresh, withoutSteps}, step0},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			leader := newLeader(Config{}, newStation(node.Config{}, true))
			for _, progress := range c.nodes {
				agent := new(member)
				agent.pulse.Progress = progress
				leader.members = append(leader.members, agent)
			}
			attempt := &Attempt{Leader: leader, number: 1, local: newRun(1), source: source}

			got := probes.Maybe(attempt.Poll().Origin)
			if got != c.want {
				t.Errorf("the origin is %+v, want %+v", got, c.want)
			}
		})
	}
}
