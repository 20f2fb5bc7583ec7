package replay

import "stepwatch/diagnose"

// nodeTrackers repeats what the WorkTracker on each node did. A tracker's answer depends on all samples since the
// series of looks began, so a node's work can be repeated only for as long as the evidence has every one of them.
type nodeTrackers struct {
	rules *diagnose.Rules
	// byNode has a tracker for each node whose samples are complete so far.
	byNode map[nodeID]*diagnose.WorkTracker
}

// nodeID includes the position in the look, because several agents can run on one host.
type nodeID struct {
	position int
	name     string
}

func newNodeTrackers(rules *diagnose.Rules) *nodeTrackers {
	return &nodeTrackers{rules: rules, byNode: map[nodeID]*diagnose.WorkTracker{}}
}

// recomputeWork replaces the Work of each node in a look. It returns false if a node has had to keep its recorded Work.
func (t *nodeTrackers) recomputeWork(look *diagnose.Look, fresh bool) (complete bool) {
	complete = true
	previous := t.byNode
	t.byNode = map[nodeID]*diagnose.WorkTracker{}
	for position := range look.Nodes {
		node := &look.Nodes[position]
		if !node.Answered || node.Launching {
			continue // The node may have taken a sample that never arrived, so its tracker is dropped.
		}
		id := nodeID{position, node.Name}
		tracker := previous[id]
		// A node's tracker answers ActivityUnknown to its first sample only, as when the node has joined late.
		if fresh || node.Work.Activity == diagnose.ActivityUnknown {
			tracker = t.rules.NewWorkTracker()
		}
		if tracker == nil || !node.WholeSample {
			complete = false
			continue
		}
		node.Work = tracker.Observe(node.Sample)
		t.byNode[id] = tracker
	}
	return complete
}
