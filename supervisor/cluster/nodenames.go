package cluster

// NodeNames returns the node of each member, the leader included. Members that share a node repeat its name.
func (l *Leader) NodeNames() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var names []string
	for _, m := range l.membership.Members() {
		names = append(names, m.Identity.Node)
	}
	return names
}
