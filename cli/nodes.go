package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"stepwatch/report"
	"stepwatch/restart/cordon"
)

func nodesCommand() *cli.Command {
	return &cli.Command{
		Name:      "nodes",
		Usage:     "list the bad nodes that your jobs avoid, or clear one",
		UsageText: "stepwatch nodes [--json | --exclude-list]\nstepwatch nodes clear NODE...",
		Flags: []cli.Flag{
			jsonFlag(),
			commandSwitch("exclude-list", "print only their names, for sbatch --exclude"),
		},
		Action: func(c *cli.Context) error {
			list, err := cordon.UserList()
			switch {
			case err != nil:
				return err
			case c.Args().First() == "clear" && c.NArg() > 1:
				return clearNodes(list, c.Args().Tail())
			case c.Args().First() == "clear":
				return usageError(c.Command, errors.New("name the node to clear"))
			case c.NArg() > 0:
				return atMostArguments(0)(c)
			}
			return listNodes(c, list)
		},
	}
}

func listNodes(c *cli.Context, list cordon.List) error {
	entries, damage := list.Entries()
	if damage != nil {
		for line := range strings.SplitSeq(damage.Error(), "\n") {
			printError(line)
		}
	}
	if c.Bool("exclude-list") {
		_, err := fmt.Println(strings.Join(cordon.NodeNames(entries), ","))
		return err
	}
	return show(c, map[string]any{"nodes": entries}, func() string { return report.Nodes(entries) })
}

// clearNodes tries every node, and returns the first error.
func clearNodes(list cordon.List, nodes []string) (firstErr error) {
	for _, node := range nodes {
		found, err := list.Clear(node)
		if err == nil && !found {
			err = errors.New("it is not on the list")
		}
		if err != nil && firstErr == nil {
			firstErr = fmt.Errorf("cannot clear %q: %w", node, err)
		}
	}
	return firstErr
}
