package cli

import (
	"slices"

	"github.com/urfave/cli/v2"

	"stepwatch/supervisor/cluster"
)

// own lists the flags that say who one stepwatch is. An outer one hands all others to its agents.
var own = []string{"nodes", "node-rank", "leader", "node-name", cluster.AgentFlag}

// locate finds our place, and takes from an outer stepwatch the flags that we were not given.
func locate(v *values) (cluster.Role, error) {
	nodes, rank, leader := v.count("nodes", 0), v.count("node-rank", -1), v.address("leader")
	if v.err != nil {
		return cluster.Role{}, v.err
	}
	place, err := cluster.FindRole(nodes, rank, leader)
	if err != nil || place.Outer == nil {
		return place, err
	}
	for name, given := range place.Outer.Flags {
		if !v.IsSet(name) {
			for _, value := range given {
				_ = v.Set(name, value) // one that we do not know is from another version, and joining will say so
			}
		}
	}
	return place, nil
}

func shared(c *cli.Context) map[string][]string {
	flags := map[string][]string{}
	for _, flag := range c.Command.Flags {
		name := flag.Names()[0]
		if !c.IsSet(name) || slices.Contains(own, name) {
			continue
		}
		if _, repeats := flag.(*cli.StringSliceFlag); repeats {
			flags[name] = c.StringSlice(name)
		} else if value := c.String(name); value != "" {
			flags[name] = []string{value}
		}
	}
	return flags
}
