package cli

import (
	"github.com/urfave/cli/v2"

	"stepwatch/probes"
	"stepwatch/probes/health"
	"stepwatch/report"
)

func probeCommand() *cli.Command {
	return &cli.Command{
		Name: "probe", Usage: "check this node's health now", UsageText: "stepwatch probe [--json] [--check CMD]... [--probe-timeout TIME]",
		Description: "Exits with 0 if it is healthy, 1 if it is unhealthy, and 2 if that is unknown.",
		Flags:       []cli.Flag{jsonFlag(), checkFlag(""), probeTimeoutFlag("")}, Before: atMost(0),
		Action: func(c *cli.Context) error {
			v := &values{Context: c}
			timeout := v.probeTimeout()
			if v.err != nil {
				return v.err
			}
			result := health.Probe(c.Context, health.Config{Checks: v.list("check"), Timeout: timeout})
			if err := show(c, result, func() string { return report.Probe(result) }); err != nil {
				return err
			}
			return map[probes.Verdict]exitCode{probes.Healthy: 0, probes.Unhealthy: 1, probes.Unknown: 2}[result.Verdict]
		},
	}
}
