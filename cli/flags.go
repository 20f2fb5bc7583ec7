package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"
)

// flagCategory is a heading in a command's help. Its methods declare the flags that are settings, and so can also be
// given in a variable or in the config file.
type flagCategory string

// value declares a flag with a value. All values are strings to the library, and a flagReader parses them, so that
// an error says where the value came from and what is expected. defaultText is only shown to the user.
func (c flagCategory) value(name, defaultText, usage string) cli.Flag {
	return &cli.StringFlag{Category: string(c), Name: name, DefaultText: defaultText, Usage: usage}
}

// toggle declares a flag without a value.
func (c flagCategory) toggle(name, usage string) cli.Flag {
	return &cli.BoolFlag{Category: string(c), Name: name, Usage: usage, DisableDefaultText: true}
}

// repeatable declares a flag that can be given many times, once in a variable, or as a list in the config file.
func (c flagCategory) repeatable(name, usage string) cli.Flag {
	return &cli.StringSliceFlag{Category: string(c), Name: name, Usage: usage, KeepSpace: true}
}

// commandSwitch declares a flag that has no value and no environment variable.
func commandSwitch(name, usage string) cli.Flag {
	return &cli.BoolFlag{Name: name, Usage: usage, DisableDefaultText: true}
}

func jsonFlag() cli.Flag { return commandSwitch("json", "print JSON") }

func checkFlag(category flagCategory) cli.Flag {
	return category.repeatable("check", "also check the node with `CMD`, which exits with 0 if healthy and 1 if not")
}

func probeTimeoutFlag(category flagCategory) cli.Flag {
	return category.value("probe-timeout", "60s", "allow `TIME` for each check of a node, and each command of yours")
}

// flagReader parses the values of flags, and keeps the first error.
type flagReader struct {
	context *cli.Context
	err     error
}

// isGiven reports whether a flag has a value from any source. Context.IsSet would run a regular expression on the names
// of all flags each time, which adds a millisecond to every launch.
func isGiven(c *cli.Context, name string) bool { return slices.Contains(c.LocalFlagNames(), name) }

// parse calls read with a flag's value, if the flag was given.
func (f *flagReader) parse(name string, read func(text string) error) {
	if !isGiven(f.context, name) {
		return
	}
	text := f.context.String(name)
	if err := read(text); err != nil {
		f.reject(name, text, err)
	}
}

func (f *flagReader) reject(name, text string, problem error) {
	f.err = cmp.Or(f.err, fmt.Errorf("bad value %q for %s: %w", text, sourceOf(f.context, name).name, problem))
}

// duration returns nil for a flag that was not given.
func (f *flagReader) duration(name string) *time.Duration {
	var given *time.Duration
	f.parse(name, func(text string) error {
		duration, err := parseDuration(text)
		given = &duration
		return err
	})
	return given
}

func (f *flagReader) durationOr(name string, fallback time.Duration) time.Duration {
	return *cmp.Or(f.duration(name), &fallback)
}

func (f *flagReader) countOr(name string, fallback int) int {
	count := fallback
	f.parse(name, func(text string) error {
		given, err := strconv.ParseUint(text, 10, 31)
		if err != nil {
			return errors.New("use a whole number, 0 or more")
		}
		count = int(given)
		return nil
	})
	return count
}

// toggleThatNeedsHook reads a flag without a value, which is an error together with --no-inject.
func (f *flagReader) toggleThatNeedsHook(name string) bool {
	isOn := f.context.Bool(name)
	if isOn && f.context.Bool("no-inject") {
		const format = "cannot use %s with %s: it needs the Python hook"
		f.err = cmp.Or(f.err, fmt.Errorf(format, sourceOf(f.context, name).name, sourceOf(f.context, "no-inject").name))
	}
	return isOn
}

func (f *flagReader) address(name string) string {
	f.parse(name, func(text string) error {
		_, port, err := net.SplitHostPort(text)
		if err == nil {
			_, err = strconv.ParseUint(port, 10, 16)
		}
		if err != nil {
			return errors.New("use HOST:PORT")
		}
		return nil
	})
	return f.context.String(name)
}

// list returns the values of a repeatable flag, without the empty ones.
func (f *flagReader) list(name string) []string {
	return slices.DeleteFunc(f.context.StringSlice(name), func(value string) bool { return value == "" })
}

func (f *flagReader) globs(name string) []string {
	patterns := f.list(name)
	for _, pattern := range patterns {
		if _, err := filepath.Match(pattern, ""); err != nil {
			f.reject(name, pattern, err)
		}
	}
	return patterns
}

func (f *flagReader) probeTimeout() time.Duration { return f.durationOr("probe-timeout", time.Minute) }
