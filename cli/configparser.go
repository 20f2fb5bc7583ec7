package cli

// This file parses the TOML of a config file. It uses the library's syntax tree, because the decoder gives no line
// numbers and would turn 01:30:00 into a time of day.

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	toml "github.com/pelletier/go-toml/v2/unstable"
	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/internal/lazy"
)

// inlineRulesKey is the only key of a config file that is not the name of a flag.
const inlineRulesKey = "inline-rules"

// configFile is what a config file says.
type configFile struct {
	settings    settings
	inlineRules []diagnose.UserRule
}

type configParser struct {
	path   string
	syntax toml.Parser
	flags  map[string]cli.Flag
	// lineOfKey has the keys that have been seen so far.
	lineOfKey map[string]int
	file      configFile
}

func parseConfigFile(path, text string) (configFile, error) {
	p := &configParser{path: path, flags: settingFlags(), lineOfKey: map[string]int{}}
	p.file.settings = settings{}
	text = diagnose.WithPlainWhitespace(text)
	p.syntax.Reset([]byte(text))
	for p.syntax.NextExpression() {
		expression := p.syntax.Expression()
		key, line := p.keyOf(expression)
		if err := p.add(expression, key, line); err != nil {
			return configFile{}, fmt.Errorf("%s:%d: %w", path, line, err)
		}
	}
	if syntaxError, found := errors.AsType[*toml.ParserError](p.syntax.Error()); found {
		line := p.lineOf(p.syntax.Range(syntaxError.Highlight))
		remedy := remedyForSyntax(strings.Split(text, "\n")[line-1])
		return configFile{}, fmt.Errorf("%s:%d: this is not valid TOML (%w); %s", path, line, syntaxError, remedy)
	}
	return p.file, p.syntax.Error()
}

func (p *configParser) lineOf(text toml.Range) int { return p.syntax.Shape(text).Start.Line }

// keyOf returns the key of an assignment, or the name of a section.
func (p *configParser) keyOf(expression *toml.Node) (key string, line int) {
	var parts []string
	for part := expression.Key(); part.Next(); {
		parts = append(parts, string(part.Node().Data))
		line = p.lineOf(part.Node().Raw)
	}
	return strings.Join(parts, "."), line
}

func (p *configParser) add(expression *toml.Node, key string, line int) error {
	name := strings.ReplaceAll(key, "_", "-")
	flag, isFlag := p.flags[name]
	switch {
	case expression.Kind != toml.KeyValue && name == "rules":
		return errors.New("the file has no sections; write your rules as " + inlineRulesKey + " = '''...'''")
	case expression.Kind != toml.KeyValue:
		return fmt.Errorf("the file has no sections; remove the line [%s]", key)
	case name == "config":
		return errors.New("a config file cannot name another config file")
	case !isFlag && name != inlineRulesKey:
		return unknownKeyError(key)
	case p.lineOfKey[name] != 0:
		return fmt.Errorf("%s is already set in line %d", key, p.lineOfKey[name])
	}
	p.lineOfKey[name] = line
	if name == inlineRulesKey {
		return p.addInlineRules(expression.Value())
	}
	fileAndLine := fmt.Sprintf("%s:%d", p.path, line)
	given := setting{source: source{kind: fromConfigFile, name: key + " at " + fileAndLine, fileAndLine: fileAndLine}}
	for _, value := range elementsOf(expression.Value()) {
		text, err := textOf(value, flag)
		if err != nil {
			return fmt.Errorf("%s %w", key, err)
		}
		given.values = append(given.values, text)
	}
	if _, repeats := flag.(*cli.StringSliceFlag); !repeats && expression.Value().Kind == toml.Array {
		return fmt.Errorf("%s takes one value, not a list", key)
	}
	if name == "rules" && slices.ContainsFunc(given.values, looksLikeRule.Matches) {
		return errors.New("rules takes the names of files; write the rules themselves as " + inlineRulesKey)
	}
	p.file.settings[name] = given
	return nil
}

var looksLikeRule = lazy.Compile(`(?m)^\s*(?:error|progress|frame)\s+\S+\s+\S`)

func unknownKeyError(key string) error {
	if meant := suggestName(key, append(settingNames(), inlineRulesKey)); meant != "" && meant != "config" {
		return fmt.Errorf("unknown key %q; did you mean %s?", key, meant)
	}
	return fmt.Errorf("unknown key %q; the keys are the flags that stepwatch run --help lists", key)
}

// elementsOf returns the elements of a list, or else the value itself.
func elementsOf(value *toml.Node) []*toml.Node {
	if value.Kind != toml.Array {
		return []*toml.Node{value}
	}
	var elements []*toml.Node
	for element := value.Children(); element.Next(); {
		elements = append(elements, element.Node())
	}
	return elements
}

// textOf returns a value as the user would write it after the flag. The error continues a sentence about the key.
func textOf(value *toml.Node, flag cli.Flag) (string, error) {
	text := string(value.Data)
	_, isToggle := flag.(*cli.BoolFlag)
	switch {
	case value.Kind == toml.Array || value.Kind == toml.InlineTable:
		return "", errors.New("takes a text or a number, not a table or a list of lists")
	case value.Kind == toml.Bool && !isToggle:
		return "", fmt.Errorf("takes a value, not %s; see stepwatch run --help", text)
	case value.Kind == toml.Integer || value.Kind == toml.Float:
		return strings.ReplaceAll(text, "_", ""), nil
	case strings.Contains(text, "\b"): // This is a regular expression's \b, which double quotes make a backspace.
		return "", errors.New(`has \b between double quotes, where it means a backspace; use single quotes`)
	}
	return text, nil
}

// addInlineRules takes one text with a rule in each line, or a list of such texts.
func (p *configParser) addInlineRules(value *toml.Node) error {
	for _, element := range elementsOf(value) {
		if element.Kind != toml.String {
			return errors.New(inlineRulesKey + " takes a text with one rule in each line")
		}
		text, err := textOf(element, nil)
		if err != nil {
			return fmt.Errorf("%s %w", inlineRulesKey, err)
		}
		linesBefore := p.lineOf(element.Raw) - 1
		if opensWithLineBreak.Matches(string(p.syntax.Raw(element.Raw))) {
			linesBefore++
		}
		// The empty lines give each rule the number of its line in the config file.
		rules := diagnose.ParseUserRules(p.path, strings.Repeat("\n", linesBefore)+text)
		p.file.inlineRules = append(p.file.inlineRules, rules...)
	}
	if len(encodeRules(p.file.inlineRules)) > maxSentRulesBytes {
		return errors.New(inlineRulesKey + " has too many rules; move them into a file, and name that file in rules")
	}
	return nil
}

// opensWithLineBreak matches a text of many lines from which TOML drops the first line break.
var opensWithLineBreak = lazy.Compile(`^(?:'''|""")\n`)

// syntaxRemedies has the common mistakes in a line of TOML. The first row that matches counts.
var syntaxRemedies = []struct {
	line   lazy.Pattern
	remedy string
}{
	{lazy.Compile(`^[^'"]*[“”‘’]`), `use the plain quotes " or '`},
	{lazy.Compile(`^[^']*".*\\`), `put a text with backslashes into single quotes, as in 'step (\d+)'`},
	{lazy.Compile(`(?i)=\s*(?:true|false|yes|no)\s*(?:#|$)`), "write true or false, in lower case"},
	{lazy.Compile(`^[^'"]*=\s*[^\s'"\[]`), `put the value in quotes, as in timeout = "10min"`},
}

func remedyForSyntax(line string) string {
	for _, row := range syntaxRemedies {
		if row.line.Matches(line) {
			return row.remedy
		}
	}
	return `write one setting to a line, as in timeout = "10min" or observe = true`
}
