package cli

// This file is the part of "stepwatch doctor" that shows the settings which a run would have.

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/secret"
	"stepwatch/report"
	"stepwatch/supervisor/doctor"
)

const settingsCheck = "settings"

// shownSetting is one value of a setting. A repeatable flag has one entry for each of its values.
type shownSetting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
	// Source is "flag", "variable", "file" or "default".
	Source string `json:"source"`
	// Where is the flag, the variable, or the file with its line. It is empty for a default.
	Where string `json:"where,omitempty"`
}

// examineSettings reads the settings as "stepwatch run" would with the given flags, but starts nothing.
func examineSettings(runArgs []string) (shown []shownSetting, results []doctor.Result) {
	var configPath string
	app := newApp()
	app.Command(runCommandName).Action = func(c *cli.Context) error {
		_, err := readRunConfig(c)
		configPath = loadedSettings(c).configPath
		shown = settingsInForce(c)
		return err
	}
	if err := app.Run(slices.Concat([]string{app.Name, runCommandName}, runArgs)); err != nil {
		const remedy = "correct this setting, since no job can start with it"
		shown = []shownSetting{}
		results = append(results, doctor.Result{Check: settingsCheck, Message: err.Error(), Remedy: remedy})
	} else {
		message := describeValidSettings(configPath)
		results = append(results, doctor.Result{Check: settingsCheck, Works: true, Message: message})
	}
	for _, problem := range unknownVariables(os.Environ()) {
		results = append(results, doctor.Result{Check: settingsCheck, Message: problem, Remedy: "rename or unset it"})
	}
	for i := range results {
		results[i].Message = secret.Redact(results[i].Message)
	}
	return shown, results
}

func describeValidSettings(configPath string) string {
	if configPath != "" {
		return "your settings are valid; the config file is " + configPath
	}
	return "your settings are valid; there is no config file at " + cmp.Or(defaultConfigPath(), "~/.config/stepwatch")
}

// settingsInForce lists the settings that have been given, then the inline rules, and then the defaults that have a
// value.
func settingsInForce(c *cli.Context) []shownSetting {
	var given, defaults []shownSetting
	for _, flag := range c.Command.VisibleFlags() {
		name := flag.Names()[0]
		if name == "config" {
			continue
		}
		if name == "startup-timeout" && !isGiven(c, name) && isGiven(c, "timeout") && c.String("timeout") != "auto" {
			given = append(given, showSetting(name, c.String("timeout"), sourceOf(c, "timeout")))
			continue
		}
		if !isGiven(c, name) {
			if withValue, hasValue := flag.(*cli.StringFlag); hasValue && withValue.DefaultText != "" {
				defaults = append(defaults, shownSetting{Name: name, Value: withValue.DefaultText, Source: "default"})
			}
			continue
		}
		for _, value := range valuesOf(c, flag) {
			given = append(given, showSetting(name, value, sourceOf(c, name)))
		}
	}
	for _, rule := range loadedSettings(c).inlineRules {
		inFile := source{kind: fromConfigFile, fileAndLine: rule.FileAndLine}
		given = append(given, showSetting(inlineRulesKey, rule.Text, inFile))
	}
	return append(given, defaults...)
}

func showSetting(name, value string, from source) shownSetting {
	sourceNames := map[sourceKind]string{fromVariable: "variable", fromConfigFile: "file"}
	return shownSetting{
		Name:   name,
		Value:  secret.Redact(value),
		Source: cmp.Or(sourceNames[from.kind], "flag"),
		Where:  cmp.Or(from.fileAndLine, from.name),
	}
}

// settingsText puts the value last, since a command or a rule can be long.
func settingsText(shown []shownSetting) string {
	if len(shown) == 0 {
		return ""
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "\nSETTING\tFROM\tVALUE\n")
	for _, s := range shown {
		fmt.Fprintf(table, "%s\t%s\t%s\n", s.Name, report.OneLine(cmp.Or(s.Where, s.Source)), report.OneLine(s.Value))
	}
	table.Flush()
	return text.String()
}
