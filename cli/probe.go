package cli

import (
	"github.com/urfave/cli/v2"

	"stepwatch/probes"
	"stepwatch/report"
	"stepwatch/supervisor/inspect"
)

func probeCommand() *cli.Command {
	return &cli.Command{
		Name: "probe", Usage: "check this node's GPUs now", UsageText: "stepwatch probe [--json] [--probe-timeout TIME]",
		Description: "Exits with 0 if they are healthy, 1 if one is unhealthy, and 2 if that is unknown.",
		Flags:       []cli.Flag{jsonFlag(), probeTimeoutFlag("")}, Before: atMost(0),
		Action: func(c *cli.Context) error {
			v := &values{Context: c}
			timeout := v.probeTimeout()
			if v.err != nil {
				return v.err
			}
			result := inspect.Probe(c.Context, timeout)
			if err := show(c, result, func() string { return report.Probe(result) }); err != nil {
				return err
			}
			return map[probes.Verdict]exitCode{probes.Healthy: 0, probes.Unhealthy: 1, probes.Unknown: 2}[result.Verdict]
		},
	}
}
