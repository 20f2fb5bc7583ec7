package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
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

// repeatable is a flag that can be given many times, or once in the environment.
func repeatable(category, name, usage string) cli.Flag {
	return &cli.StringSliceFlag{Category: category, Name: name, Usage: usage, KeepSpace: true, EnvVars: []string{variableOf(name)}}
}

func checkFlag(category string) cli.Flag {
	return repeatable(category, "check", "also check the node with `CMD`: 0 is healthy, 1 unhealthy")
}

func probeTimeoutFlag(category string) cli.Flag {
	return option(category, "probe-timeout", "60s", "the `TIME` that a probe or a command of yours may take")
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

func (v *values) count(name string, fallback int) int {
	v.parse(name, func(text string) error {
		count, err := strconv.ParseUint(text, 10, 31)
		if fallback = int(count); err != nil {
			return errors.New("use a whole number, 0 or more")
		}
		return nil
	})
	return fallback
}

func (v *values) address(name string) string {
	v.parse(name, func(text string) error {
		_, port, err := net.SplitHostPort(text)
		if _, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil {
			return errors.New("use HOST:PORT")
		}
		return nil
	})
	return v.String(name)
}

func (v *values) list(name string) []string {
	return slices.DeleteFunc(v.StringSlice(name), func(value string) bool { return value == "" })
}

func (v *values) globs(name string) []string {
	patterns := v.list(name)
	for _, pattern := range patterns {
		if _, err := filepath.Match(pattern, ""); err != nil {
			v.err = cmp.Or(v.err, fmt.Errorf("bad value %q for --%s: %w", pattern, name, err))
		}
	}
	return patterns
}

func (v *values) probeTimeout() time.Duration { return v.durationOr("probe-timeout", time.Minute) }
