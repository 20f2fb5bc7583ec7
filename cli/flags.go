package cli

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
)

func variableOf(flag string) string {
	return "STEPWATCH_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// option is a flag with a value, which can also be given in the environment. Values are parsed by us
// and not by the library, so that an error says where the value came from and what is expected.
func option(category, name, fallback, usage string) cli.Flag {
	return &cli.StringFlag{Category: category, Name: name, DefaultText: fallback, Usage: usage, EnvVars: []string{variableOf(name)}}
}

func toggle(category, name, usage string) cli.Flag {
	return &cli.BoolFlag{Category: category, Name: name, Usage: usage, DisableDefaultText: true, EnvVars: []string{variableOf(name)}}
}

func probeTimeoutFlag(category string) cli.Flag {
	return option(category, "probe-timeout", "60s", "the `TIME` that a probe or a --collect command may take")
}

// values reads flags, and keeps the first error.
type values struct {
	*cli.Context
	err error
}

// parse calls read with a flag's value, unless it has none. An empty variable is none.
func (v *values) parse(name string, read func(string) error) {
	text, source := v.String(name), "--"+name
	if given, set := os.LookupEnv(variableOf(name)); set && given == text {
		if source = variableOf(name); text == "" {
			return
		}
	}
	if !v.IsSet(name) {
		return
	}
	if err := read(text); err != nil {
		v.err = cmp.Or(v.err, fmt.Errorf("bad value %q for %s: %w", text, source, err))
	}
}

// duration returns nil for a flag that was not given.
func (v *values) duration(name string) (d *time.Duration) {
	v.parse(name, func(text string) (err error) {
		d = new(time.Duration)
		*d, err = parseDuration(text)
		return err
	})
	return d
}

func (v *values) durationOr(name string, fallback time.Duration) time.Duration {
	return *cmp.Or(v.duration(name), &fallback)
}

func (v *values) probeTimeout() time.Duration { return v.durationOr("probe-timeout", time.Minute) }
