package cli

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/node"
)

func dumpCommand() *cli.Command {
	return &cli.Command{
		Name: "dump", Usage: "show a running job's stacks and diagnosis, and leave it running",
		UsageText: "stepwatch dump [--json] [--all] [DIR | --pid PID...]",
		Flags: []cli.Flag{
			jsonFlag(),
			&cli.BoolFlag{Name: "all", Usage: "show every thread of every process", DisableDefaultText: true},
			&cli.StringSliceFlag{Name: "pid", Usage: "dump the process `PID` and its descendants, however they were started"},
		},
		Action: func(c *cli.Context) error {
			dump := dumpRun
			if c.IsSet("pid") {
				dump = dumpProcesses
			}
			incident, err := dump(c)
			if err != nil {
				return err
			}
			return showIncident(c, *incident, report.Headline(*incident)+"; if the job is stalled:")
		},
	}
}

func dumpRun(c *cli.Context) (*record.Incident, error) {
	if err := atMost(1)(c); err != nil {
		return nil, err
	}
	return send(c, control.Dump)
}

func send(c *cli.Context, command control.Command) (*record.Incident, error) {
	run, err := record.Read(c.Args().First())
	if err != nil {
		return nil, err
	}
	return control.Send(run, command)
}

func dumpProcesses(c *cli.Context) (*record.Incident, error) {
	var pids []int
	list := strings.Join(append(c.StringSlice("pid"), c.Args().Slice()...), " ")
	for word := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		pid, err := strconv.ParseUint(word, 10, 31)
		if err != nil {
			return nil, fmt.Errorf("bad value %q for --pid: use a process id", word)
		}
		pids = append(pids, int(pid))
	}
	if len(pids) == 0 {
		return nil, fmt.Errorf("bad value %q for --pid: use a process id", list)
	}
	evidence, err := node.Foreign(c.Context, pids)
	if err != nil {
		return nil, err
	}
	incident := record.NewIncident(diagnose.NewRules().Stall(evidence), evidence.Processes)
	incident.Host, _ = os.Hostname()
	return &incident, nil
}

func showIncident(c *cli.Context, incident record.Incident, headline string) error {
	incident = record.Redacted(incident)
	return show(c, incident, func() string {
		stacks := report.Groups(incident.Groups)
		if c.Bool("all") {
			stacks = report.Stacks(incident)
		}
		return fmt.Sprintf("%s\n%sstacks, innermost call first:\n%s", headline, report.Incident(incident, ""), stacks)
	})
}
