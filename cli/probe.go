package cli

import (
	"os"

	"github.com/urfave/cli/v2"

	"stepwatch/probes"
	"stepwatch/probes/health"
	"stepwatch/report"
)

var exitCodeOfVerdict = map[probes.Verdict]exitCode{probes.Healthy: 0, probes.Unhealthy: 1, probes.Unknown: 2}

func probeCommand() *cli.Command {
	return &cli.Command{
		Name:        "probe",
		Usage:       "check this node's GPUs and health now",
		UsageText:   "stepwatch probe [--json] [--check CMD]... [--probe-timeout TIME]",
		Description: "The exit code is 0 if the node is healthy, 1 if it is unhealthy, and 2 if its health is unknown.",
		Flags:       []cli.Flag{jsonFlag(), checkFlag(""), probeTimeoutFlag(""), configFlag("")},
		Before:      atMostArguments(0),
		Action:      probe,
	}
}

func probe(c *cli.Context) error {
	names := []string{"check", "probe-timeout"}
	// stepwatch sets STEPWATCH_CHECK to "" for a --check command. If that command calls "stepwatch probe", the config
	// file's checks must be skipped, or they would recurse.
	if value, isSet := os.LookupEnv(variableOf("check")); isSet && value == "" {
		names = names[1:]
	}
	if err := loadSettings(c, names...); err != nil {
		return err
	}
	flags := &flagReader{context: c}
	config := health.Config{Checks: flags.list("check"), Timeout: flags.probeTimeout()}
	if flags.err != nil {
		return flags.err
	}
	result := health.Probe(c.Context, config)
	if err := show(c, result, func() string { return report.Probe(result) }); err != nil {
		return err
	}
	return exitCodeOfVerdict[result.Verdict]
}
