package diagnose

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/joblog"
)

// This file adds a user's own rules to the tables. docs/rules.md describes their format.

// UserRule is one line of a file of rules. It is stored with a run's evidence, so that a replay applies it too.
type UserRule struct {
	// FileAndLine says where the rule stands, as in "site.rules:3".
	FileAndLine string `json:"file_and_line"`
	Text        string `json:"rule"`
}

// WithPlainWhitespace gives a user's file the line ends of Unix. It also replaces the non-breaking spaces that text
// copied from a web page may contain.
func WithPlainWhitespace(text string) string {
	return strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ").Replace(text)
}

// ParseUserRules returns the lines of a file that are neither empty nor comments. Rules.With checks them.
func ParseUserRules(fileName, text string) []UserRule {
	var rules []UserRule
	number := 0
	for line := range strings.Lines(WithPlainWhitespace(text)) {
		number++
		line = strings.TrimSpace(line)
		if line != "" && !strings.HasPrefix(line, "#") {
			rules = append(rules, UserRule{FileAndLine: fmt.Sprintf("%s:%d", fileName, number), Text: line})
		}
	}
	return rules
}

// These tables have what the second word of a rule may be, for each first word.
var (
	errorMeanings = map[string]errorRule{
		"stop":       {cause: Crash},
		"retry":      {cause: Crash, retry: retryLater},
		"retry-once": {cause: Crash, retry: retryOnce},
		"crash":      {cause: Crash},
		"oom":        {cause: OOM, retry: retryOnce},
		"gpu-fault":  {cause: GPUFault, retry: retryOnce},
		"victim":     {secondary: true},
		"ignore":     {cause: Crash, harmless: true},
	}
	progressMeanings = map[string]joblog.Strength{
		"step":    joblog.Step,
		"counter": joblog.OtherCounter,
		"ignore":  joblog.Nothing,
	}
	frameMeanings = map[string]threadKind{
		"collective": kindCollective,
		"rendezvous": kindRendezvous,
		"dataloader": kindDataLoader,
		"storage":    kindStorage,
		"lock":       kindFileLock,
		"gpu":        kindCUDA,
	}
)

// userTables holds the rows that come before the built-in ones.
type userTables struct {
	errorRules    []errorRule
	progressRules []joblog.ProgressRule
	frameRules    []frameRule
}

// With returns these rules with the user's rules in front of them. It leaves out each bad rule, and says why.
func (r *Rules) With(userRules []UserRule) (extended *Rules, problems []error) {
	if len(userRules) == 0 {
		return r, nil
	}
	var own userTables
	for _, rule := range userRules {
		if err := own.add(rule); err != nil {
			problems = append(problems, fmt.Errorf("bad rule at %s: %w", rule.FileAndLine, err))
		}
	}
	extended = newRules(slices.Concat(own.frameRules, r.frameRules), slices.Concat(own.errorRules, r.errorRules))
	extended.progressRules = slices.Concat(own.progressRules, r.progressRules)
	extended.userRules = slices.Concat(userRules, r.userRules)
	return extended, problems
}

// UserRules returns the rules that With has added.
func (r *Rules) UserRules() []UserRule { return r.userRules }

func (t *userTables) add(rule UserRule) error {
	subject, rest := cutWord(rule.Text)
	meaning, expression := cutWord(rest)
	switch subject {
	case "error":
		return t.addErrorRule(meaning, expression, rule.FileAndLine)
	case "progress":
		return t.addProgressRule(meaning, expression)
	case "frame":
		return t.addFrameRule(meaning, expression)
	}
	return fmt.Errorf("it begins with %q; begin it with error, progress or frame", subject)
}

func cutWord(text string) (word, rest string) {
	end := strings.IndexAny(text+" ", " \t")
	return text[:end], strings.TrimSpace(text[end:])
}

func (t *userTables) addErrorRule(meaning, expression, fileAndLine string) error {
	rule, err := lookUpMeaning(errorMeanings, meaning)
	if err != nil {
		return err
	}
	if _, err := compileUserPattern(expression); err != nil {
		return err
	}
	rule.messages = []string{expression}
	if meaning == "stop" {
		rule.noRetryReason = "the rule at " + fileAndLine + " forbids a restart"
	}
	t.errorRules = append(t.errorRules, rule)
	return nil
}

func (t *userTables) addProgressRule(meaning, expression string) error {
	strength, err := lookUpMeaning(progressMeanings, meaning)
	if err != nil {
		return err
	}
	pattern, err := compileUserPattern(expression)
	if err != nil {
		return err
	}
	t.progressRules = append(t.progressRules, joblog.ProgressRule{Pattern: pattern, Strength: strength})
	return nil
}

// addFrameRule reads "FUNCTION", "FUNCTION in FILE" or "in FILE".
func (t *userTables) addFrameRule(meaning, expressions string) error {
	kind, err := lookUpMeaning(frameMeanings, meaning)
	if err != nil {
		return err
	}
	words := strings.Fields(expressions)
	rule := frameRule{kind: kind}
	if len(words) >= 2 && words[len(words)-2] == "in" {
		file := words[len(words)-1]
		if _, err := compileUserPattern(file); err != nil {
			return err
		}
		rule.file = lazy.Compile(file)
		words = words[:len(words)-2]
	}
	if len(words) > 1 || slices.Contains(words, "in") {
		return errors.New(`after the second word, write FUNCTION, "FUNCTION in FILE" or "in FILE"; write a space as \s`)
	}
	if len(words) == 1 || rule.file == nil {
		function := strings.Join(words, "")
		if _, err := compileUserPattern(function); err != nil {
			return err
		}
		// The group makes the function's whole name the name of the operation.
		rule.function = lazy.Compile(`^(.*(?:` + function + `).*)$`)
		if kind == kindCollective || kind == kindRendezvous {
			rule.operation = "$1"
		}
	}
	t.frameRules = append(t.frameRules, rule)
	return nil
}

func lookUpMeaning[T any](meanings map[string]T, word string) (T, error) {
	meaning, known := meanings[word]
	if !known {
		choices := strings.Join(slices.Sorted(maps.Keys(meanings)), ", ")
		return meaning, fmt.Errorf("its second word is %q; use one of %s", word, choices)
	}
	return meaning, nil
}

// compileUserPattern also refuses the patterns that are valid, but are unlikely to mean what their author thinks.
func compileUserPattern(expression string) (*regexp.Regexp, error) {
	pattern, err := regexp.Compile(expression)
	switch {
	case expression == "":
		return nil, errors.New("it has no pattern")
	case err != nil:
		return nil, err
	case pattern.MatchString(""):
		return nil, errors.New("its pattern matches an empty text, and so may match anything")
	case strings.ContainsAny(expression, "\x00\x1b"):
		return nil, errors.New("its pattern has a control character, but output is matched without colour codes")
	case quotedPattern.Matches(expression):
		return nil, errors.New(`its pattern is in quotes; leave them out, or write \" to match one`)
	case strings.Contains(expression, " # "), strings.Contains(expression, "\t# "):
		return nil, errors.New(`put the comment on a line of its own, or write \# to match a #`)
	}
	// An open \Q would swallow what is put around the pattern.
	_, err = regexp.Compile("(?:" + expression + ")")
	return pattern, err
}

var quotedPattern = lazy.Compile(`^(?:".*"|'.*'|“.*”|‘.*’)$`)
