package cli

import (
	"slices"

	"github.com/urfave/cli/v2"

	"stepwatch/supervisor/cluster"
)

// identityFlags say which stepwatch of a job this one is. A leader hands all other flags to the agents it starts.
var identityFlags = []string{"nodes", "node-rank", "leader", "node-name", cluster.AgentFlag}

// leaderKey names an inner agent's contact in the app's metadata.
const leaderKey = "leader"

// readRole finds out whether this stepwatch leads, is a peer or is an agent. An agent that its leader has started
// also takes over those of the leader's flags that it was not given itself.
func readRole(flags *flagReader) (cluster.Role, error) {
	nodes := flags.countOr("nodes", 0)
	rank := flags.countOr("node-rank", -1)
	leader := flags.address("leader")
	if flags.err != nil {
		return cluster.Role{}, flags.err
	}
	role, err := cluster.FindRole(nodes, rank, leader)
	if err != nil || role.Outer == nil {
		return role, err
	}
	flags.context.App.Metadata[leaderKey] = role.Outer
	for name, values := range role.Outer.Flags {
		if isGiven(flags.context, name) || name == userRulesKey {
			continue
		}
		for _, value := range values {
			// An unknown flag comes from another version, which the agent will be told when it joins.
			_ = flags.context.Set(name, value)
		}
	}
	keepRecordOutOfContainer(flags.context)
	return role, nil
}

// leaderOf returns the contact that readRole has found, or nil if this stepwatch is no inner agent.
func leaderOf(c *cli.Context) *cluster.Contact {
	leader, _ := c.App.Metadata[leaderKey].(*cluster.Contact)
	return leader
}

// isInherited reports whether an inner agent has the same values of a repeatable flag as its leader. The values may
// have come with the contact, or in the flag's variable.
func isInherited(c *cli.Context, leader *cluster.Contact, name string) bool {
	return slices.Equal(c.StringSlice(name), leader.Flags[name])
}

// flagsForAgents returns the values of the flags that were given, by name.
func flagsForAgents(c *cli.Context) map[string][]string {
	given := map[string][]string{}
	for _, flag := range c.Command.Flags {
		name := flag.Names()[0]
		if !isGiven(c, name) || slices.Contains(identityFlags, name) {
			continue
		}
		if _, repeats := flag.(*cli.StringSliceFlag); repeats {
			given[name] = c.StringSlice(name)
		} else if value := c.String(name); value != "" {
			given[name] = []string{value}
		}
	}
	if rules := rulesForAgents(c); rules != "" {
		given[userRulesKey] = []string{rules}
	}
	return given
}
