package cli

// This file finds out whether this stepwatch leads its job, and passes a leader's settings on to its inner agents.

import (
	"cmp"
	"maps"
	"os"
	"slices"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/supervisor/cluster"
)

// ownFlags concern only the stepwatch that was given them. A leader hands all other flags to the agents it starts.
var ownFlags = []string{"nodes", "node-rank", "leader", "node-name", "config"}

// overriddenVariablesKey is an extra entry in Contact.Flags. It lists, as NAME=value, the leader's variables that a
// flag on the leader's command line overrides. Agents inherit those variables, and must ignore them.
const overriddenVariablesKey = "overridden-variables"

// loadRunSettings is loadSettings for "run". An inner agent takes its leader's settings in the place of the config
// file, which its node or container may lack.
func loadRunSettings(c *cli.Context) error {
	leader := findLeader(c)
	variables := settingsFromVariables(settingNames())
	if leader != nil {
		for name, variable := range variables {
			if slices.Contains(leader.Flags[overriddenVariablesKey], variableOf(name)+"="+variable.values[0]) {
				delete(variables, name)
			}
		}
	}
	if err := variables.apply(c); err != nil {
		return err
	}
	isAgent := leader != nil || c.Bool(cluster.AgentFlag)
	if !isAgent || sourceOf(c, "config").kind == fromCommandLine {
		if err := loadConfigFile(c, settingNames()); err != nil {
			return err
		}
	}
	if leader == nil {
		return nil
	}
	loadedSettings(c).leader = leader
	if err := settingsFromLeader(leader).apply(c); err != nil {
		return err
	}
	keepRecordOutOfContainer(c)
	return nil
}

// findLeader returns the contact of the outer stepwatch, or nil if this stepwatch is no inner agent. readRole reports
// any error later.
func findLeader(c *cli.Context) *cluster.Contact {
	if nodes := cmp.Or(c.String("nodes"), os.Getenv(variableOf("nodes"))); nodes != "" && nodes != "0" {
		return nil
	}
	role, _ := cluster.FindRole(0, -1, "")
	return role.Outer
}

// settingsFromLeader skips flags that this version does not know. The agent learns of a version mismatch when it joins.
func settingsFromLeader(leader *cluster.Contact) settings {
	inherited := settings{}
	for _, name := range settingNames() {
		if values, isSent := leader.Flags[name]; isSent {
			inherited[name] = setting{values: values, source: source{kind: fromLeader, name: "--" + name}}
		}
	}
	return inherited
}

// readRole finds out whether this stepwatch leads, is a peer or is an agent.
func readRole(flags *flagReader) (cluster.Role, error) {
	nodes := flags.countOr("nodes", 0)
	rank := flags.countOr("node-rank", -1)
	leader := flags.address("leader")
	if flags.err != nil {
		return cluster.Role{}, flags.err
	}
	return cluster.FindRole(nodes, rank, leader)
}

// leaderOf returns the contact that loadRunSettings has found, or nil if this stepwatch is no inner agent.
func leaderOf(c *cli.Context) *cluster.Contact { return loadedSettings(c).leader }

// isInherited reports whether an inner agent has the same values of a repeatable flag as its leader. The values may
// have come with the contact, or in the flag's variable.
func isInherited(c *cli.Context, leader *cluster.Contact, name string) bool {
	return slices.Equal(c.StringSlice(name), leader.Flags[name])
}

// flagsForAgents returns the values of the flags that were given, by name.
func flagsForAgents(c *cli.Context, rules *diagnose.Rules) map[string][]string {
	sent := map[string][]string{}
	for _, flag := range c.Command.VisibleFlags() {
		name := flag.Names()[0]
		if !isGiven(c, name) || slices.Contains(ownFlags, name) {
			continue
		}
		if values := valuesOf(c, flag); !slices.Equal(values, []string{""}) {
			sent[name] = values
		}
		variable := variableOf(name)
		if value := os.Getenv(variable); value != "" && sourceOf(c, name).kind == fromCommandLine {
			sent[overriddenVariablesKey] = append(sent[overriddenVariablesKey], variable+"="+value)
		}
	}
	maps.Copy(sent, rulesForAgents(c, rules))
	return sent
}
