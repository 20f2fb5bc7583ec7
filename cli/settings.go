package cli

// This file gives each flag that the command line lacks its value from a variable, or else from the config file. The
// flags of "run" are called settings. Other commands share a few of them, such as --rules.

import (
	"fmt"
	"maps"
	"slices"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/supervisor/cluster"
)

// sourceKind says how a setting was given.
type sourceKind int

const (
	fromDefault sourceKind = iota
	fromConfigFile
	fromLeader
	fromVariable
	fromCommandLine
)

// source says where the value of a setting comes from.
type source struct {
	kind sourceKind
	// name is what messages call the setting: "--timeout", "STEPWATCH_TIMEOUT" or "timeout at config.toml:3".
	name string
	// fileAndLine is set only for fromConfigFile.
	fileAndLine string
}

// setting is a value for a flag. Only a repeatable flag can have several values.
type setting struct {
	values []string
	source source
}

// settings holds the settings of one kind of source, by the names of their flags.
type settings map[string]setting

// appliedSettings is what a command has taken from outside its command line.
type appliedSettings struct {
	sources map[string]source
	// configPath is the config file that has been read, or empty. inlineRules are the rules which that file holds.
	configPath  string
	inlineRules []diagnose.UserRule
	// leader is the contact of the outer stepwatch, or nil if this stepwatch is no inner agent.
	leader *cluster.Contact
}

// loadedSettings returns the command's appliedSettings, which live in the app's metadata.
func loadedSettings(c *cli.Context) *appliedSettings {
	const key = "settings"
	if c.App.Metadata[key] == nil {
		c.App.Metadata[key] = &appliedSettings{sources: map[string]source{}}
	}
	return c.App.Metadata[key].(*appliedSettings)
}

// sourceOf says where a flag has its value from.
func sourceOf(c *cli.Context, name string) source {
	if applied, found := loadedSettings(c).sources[name]; found {
		return applied
	}
	if isGiven(c, name) {
		return source{kind: fromCommandLine, name: "--" + name}
	}
	return source{kind: fromDefault, name: "--" + name}
}

// settingFlags returns the flags that a variable or the config file can set, by name.
func settingFlags() map[string]cli.Flag {
	flags := map[string]cli.Flag{}
	for _, flag := range runCommand().VisibleFlags() {
		flags[flag.Names()[0]] = flag
	}
	return flags
}

func settingNames() []string { return slices.Sorted(maps.Keys(settingFlags())) }

// loadSettings gives the named flags their values from the variables and the config file.
func loadSettings(c *cli.Context, names ...string) error {
	if err := settingsFromVariables(names).apply(c); err != nil {
		return err
	}
	return loadConfigFile(c, names)
}

// apply sets each flag that has no value yet. So the sources must be applied from the strongest to the weakest.
func (s settings) apply(c *cli.Context) error {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if isGiven(c, name) {
			continue
		}
		given := s[name]
		for _, value := range given.values {
			// All flags but the toggles take any text here, and are checked later by a flagReader.
			if c.Set(name, value) != nil {
				return fmt.Errorf("bad value %q for %s: use true or false", value, given.source.name)
			}
		}
		loadedSettings(c).sources[name] = given.source
	}
	return nil
}

// valuesOf returns the values of a flag that has been given, as text.
func valuesOf(c *cli.Context, flag cli.Flag) []string {
	name := flag.Names()[0]
	if _, repeats := flag.(*cli.StringSliceFlag); repeats {
		return c.StringSlice(name)
	}
	return []string{c.String(name)}
}
