package supervisor

import (
	"slices"
	"testing"
	"testing/synctest"

	"stepwatch/record"
)

// NodeNames has a spare take the place of gpu-9 after the first attempt.
func (n *fakeNodes) NodeNames() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.current != nil && n.current.number > 1 {
		return []string{"gpu-17", "gpu-20", "gpu-20"}
	}
	return []string{"gpu-17", "gpu-9"}
}

func TestTheRecordHasTheNodesOfAllAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, hangs, finishes)
		f.lead(0)
		if want := []string{"gpu-9", "gpu-17", "gpu-20"}; !slices.Equal(f.record.Nodes, want) {
			t.Errorf("the nodes are %q, want %q", f.record.Nodes, want)
		}
		if f.record.State != record.Finished {
			t.Errorf("the state is %q", f.record.State)
		}
	})
}
