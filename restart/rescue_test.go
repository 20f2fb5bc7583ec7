package restart

import (
	"fmt"
	"strings"
	"testing"

	"stepwatch/diagnose"
)

func TestPlanRescue(t *testing.T) {
	blaming := func(cause diagnose.Cause, culprits ...int) RescueContext {
		return RescueContext{Diagnosis: diagnose.Diagnosis{Cause: cause, Culprits: culprits}, Node: "a"}
	}
	sharedGPU := blaming(diagnose.DeviceHang, 0)
	sharedGPU.Diagnosis.Placements = []diagnose.Placement{
		{Rank: 0, Host: "a", Device: "GPU 0"}, {Rank: 1, Host: "a", Device: "GPU 0"},
		{Rank: 2, Host: "b", Device: "GPU 0"},
	}
	type offers = []RescueOffer
	for _, c := range []struct {
		name      string
		situation RescueContext
		change    func(offers) offers
		want      string
	}{
		{"a culprit is not asked", blaming(diagnose.RankStuck, 0), nil, "[1 2]"},
		{"only culprits", blaming(diagnose.RankStuck, 0, 1, 2), nil, "no healthy rank is left"},
		{"a loader's rank comes last", blaming(diagnose.Dataloader, 0), nil, "[1 2 0]"},
		{"mismatch", blaming(diagnose.CollectiveMismatch, 0), nil, "corrupted the ranks' gradients"},
		{"CUDA's fault taints its node", blaming(diagnose.GPUFault, 0), nil, "[2]"},
		{"a stuck kernel taints its GPU", sharedGPU, nil, "[2]"},
		{"a fault of the node", blaming(diagnose.RankStuck, 0, 1), func(o offers) offers {
			o[2].NodeFault = "GPU 3 has Xid 79"
			return o
		}, "rank 2: its GPU may be faulty, since GPU 3 has Xid 79"},
		{"a dead rank still shows the sharding", RescueContext{}, func(o offers) offers {
			o[1].Exited = true
			o[1].Digests = []uint32{7, 9}
			return o
		}, "ranks 0 and 1 hold different weights"},
		{"a rank that is behind has fewer digests", RescueContext{}, func(o offers) offers {
			o[1].Exited = true
			o[1].Digests = []uint32{7}
			return o
		}, "[0 2]"},
		{"a refusal does not hide the sharding", RescueContext{}, func(o offers) offers {
			o[0].Refusal = "no"
			o[0].Digests = nil
			o[1].Digests = []uint32{9}
			return o
		}, "ranks 1 and 2 hold different weights"},
		{"a lone offer without DDP", RescueContext{}, func(o offers) offers { return o[:1] }, "in every rank"},
		{"a lone offer with DDP", RescueContext{}, func(o offers) offers {
			o[0].DDP = true
			return o[:1]
		}, "[0]"},
		{"aborts cannot be seen after a crash", RescueContext{RankHasFailed: true}, func(o offers) offers {
			o[0].SeesAborts = false
			return o
		}, "[1 2]"},
	} {
		var all offers
		for rank, node := range []string{"a", "a", "b"} {
			all = append(all, RescueOffer{Rank: rank, Node: node, World: 3, Digests: []uint32{7, 8}, SeesAborts: true})
		}
		if c.change != nil {
			all = c.change(all)
		}
		candidates, got := PlanRescue(c.situation, all)
		if len(candidates) > 0 {
			var ranks []int
			for _, candidate := range candidates {
				ranks = append(ranks, candidate.Rank)
			}
			got = fmt.Sprint(ranks)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}
