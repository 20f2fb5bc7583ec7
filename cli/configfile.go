package cli

// This file finds and reads the config file. configparser.go parses its text.

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stepwatch/internal/guard"
)

const (
	// configTimeout is how long stepwatch waits for the file system that has the config file.
	configTimeout = 10 * time.Second
	// maxUserFileBytes bounds a config file and a file of rules.
	maxUserFileBytes = 1 << 20
)

var errNoAnswer = errors.New("its file system does not answer")

// pathSettings are those in which the config file may use ~ and variables, as a shell would on the command line.
var pathSettings = []string{"checkpoint", "dir", "metrics-file", "progress-file", "rules"}

func configFlag(category flagCategory) cli.Flag {
	return category.value("config", "~/.config/stepwatch/config.toml", "read settings from `FILE`")
}

// defaultConfigPath returns "" if there is no home. A relative path is never used, since a job's working directory
// may hold other people's files.
func defaultConfigPath() string {
	folder := os.Getenv("XDG_CONFIG_HOME")
	if !filepath.IsAbs(folder) {
		folder = filepath.Join(os.Getenv("HOME"), ".config")
	}
	if !filepath.IsAbs(folder) {
		return ""
	}
	return filepath.Join(folder, "stepwatch", "config.toml")
}

// findConfigFile returns the file that the user has named, or the default file if that exists, or else "".
func findConfigFile(c *cli.Context) string {
	if isGiven(c, "config") {
		return c.String("config")
	}
	if named := os.Getenv(variableOf("config")); named != "" {
		return named
	}
	path := defaultConfigPath()
	err := guard.WithTimeout(configTimeout, errNoAnswer, func() error {
		_, err := os.Lstat(path) // A link that leads nowhere is meant as a config file, and so is an error later.
		return withoutPath(err)
	})
	if err == nil {
		return path
	}
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		printError(fmt.Sprintf("warning: cannot look for %s: %v, so any settings in that file are ignored", path, err))
	}
	return ""
}

// loadConfigFile gives the named flags their values from the config file, unless they have a value already.
func loadConfigFile(c *cli.Context, names []string) error {
	path := findConfigFile(c)
	if path == "" {
		return nil
	}
	type result struct {
		text string
		err  error
	}
	read := guard.WithTimeout(configTimeout, result{err: errNoAnswer}, func() result {
		text, err := readUserFile(path)
		return result{text, err}
	})
	if read.err != nil {
		return fmt.Errorf("cannot read the settings in %s: %w", path, read.err)
	}
	file, err := parseConfigFile(path, read.text)
	if err != nil {
		return err
	}
	wanted := settings{}
	for _, name := range names {
		given, isInFile := file.settings[name]
		if !isInFile || isGiven(c, name) || isContradicted(c, name) {
			continue
		}
		resolved, err := withPathsResolved(name, given, filepath.Dir(path))
		if err != nil {
			return err
		}
		if len(resolved.values) > 0 {
			wanted[name] = resolved
		}
	}
	loadedSettings(c).configPath = path
	loadedSettings(c).inlineRules = file.inlineRules
	return wanted.apply(c)
}

// contradictions has the pairs of settings that cannot both be on.
var contradictions = [][2]string{
	{"no-inject", "rescue"}, {"no-inject", "warm-restart"}, {"no-inject", "extend-timeouts"},
	{"no-capture", "progress-regex"},
}

// isContradicted reports whether a flag or a variable has switched on a setting that rules the named one out.
func isContradicted(c *cli.Context, name string) bool {
	return slices.ContainsFunc(contradictions, func(pair [2]string) bool {
		isOn := func(other string) bool { return isGiven(c, other) && c.String(other) != "false" }
		return pair[0] == name && isOn(pair[1]) || pair[1] == name && isOn(pair[0])
	})
}

// withPathsResolved expands ~ and variables in the paths of a setting. Files of rules are relative to the config file's
// folder. All other paths concern the job, and so stay relative to the job's working directory.
func withPathsResolved(name string, given setting, configFolder string) (setting, error) {
	if !slices.Contains(pathSettings, name) {
		return given, nil
	}
	resolved := setting{source: given.source}
	for _, value := range given.values {
		path, unsetVariable := expandPath(value)
		if strings.HasPrefix(unsetVariable, "SLURM_") {
			continue // The path is meant for other jobs, such as those under Slurm or in an array.
		}
		if unsetVariable != "" {
			const format = "bad value %q for %s: the variable %s is not set"
			return given, fmt.Errorf(format, value, given.source.name, unsetVariable)
		}
		if name == "rules" && path != "" && !filepath.IsAbs(path) {
			path = filepath.Join(configFolder, path)
		}
		resolved.values = append(resolved.values, path)
	}
	return resolved, nil
}

// expandPath also returns the first variable of the path that is not set, if any.
func expandPath(path string) (expanded, unsetVariable string) {
	if path == "~" || strings.HasPrefix(path, "~/") {
		path = "${HOME}" + path[1:]
	}
	expanded = os.Expand(path, func(variable string) string {
		value := os.Getenv(variable)
		if value == "" {
			unsetVariable = cmp.Or(unsetVariable, variable)
		}
		return value
	})
	return expanded, unsetVariable
}

// readUserFile reads a text that a user has written. The error leaves it to the caller to name the file.
func readUserFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", withoutPath(err)
	}
	defer file.Close()
	decoded := transform.NewReader(file, unicode.BOMOverride(transform.Nop))
	text, err := io.ReadAll(io.LimitReader(decoded, maxUserFileBytes+1))
	if len(text) > maxUserFileBytes {
		return "", fmt.Errorf("the file is larger than %d MiB", maxUserFileBytes>>20)
	}
	return string(text), withoutPath(err)
}

// withoutPath removes the name of the file from an error. The error may be nil.
func withoutPath(err error) error {
	if pathError, hasPath := errors.AsType[*fs.PathError](err); hasPath {
		return pathError.Err
	}
	return err
}
