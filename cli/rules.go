package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/urfave/cli/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stepwatch/diagnose"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/cluster"
)

const (
	// maxRulesBytes bounds a file of rules.
	maxRulesBytes = 1 << 20
	// maxSentRulesBytes bounds the rules that a leader sends to its agents. They travel in a variable, which Linux
	// limits to 128 KiB, and quoting can double their size.
	maxSentRulesBytes = 32 << 10
	// userRulesKey names the rules of --rules, both in the app's metadata and among the flags that a leader sends.
	userRulesKey = "user-rules"
)

func rulesFlag(category flagCategory) cli.Flag {
	return category.repeatable("rules", "add the error, progress and frame rules in `FILE`")
}

// readRules returns the built-in rules, with those of --rules in front of them.
func readRules(c *cli.Context) (*diagnose.Rules, error) {
	if leader := leaderOf(c); leader != nil || c.Bool(cluster.AgentFlag) {
		return readAgentRules(c, leader), nil
	}
	userRules, err := readUserRules(c)
	if err != nil {
		return nil, err
	}
	rules, problems := diagnose.NewRules().With(userRules)
	if len(problems) == 0 {
		c.App.Metadata[userRulesKey] = userRules
		return rules, nil
	}
	const maxShown = 10
	for _, problem := range problems[:min(len(problems), maxShown)] {
		printError(problem.Error())
	}
	if len(problems) > maxShown {
		printError(fmt.Sprintf("%d more rules are bad", len(problems)-maxShown))
	}
	return nil, exitCode(exitOwnError)
}

// readAgentRules is readRules for an inner agent, which must not fail its task over a file that only the leader sees.
// leader is nil if srun has not passed the contact on.
func readAgentRules(c *cli.Context, leader *cluster.Contact) *diagnose.Rules {
	if leader == nil {
		return diagnose.NewRules()
	}
	var userRules []diagnose.UserRule
	var err error
	if sent := leader.Flags[userRulesKey]; len(sent) == 1 && isInherited(c, leader, "rules") {
		err = json.Unmarshal([]byte(sent[0]), &userRules)
	} else {
		userRules, err = readUserRules(c)
	}
	rules, problems := diagnose.NewRules().With(userRules)
	if err == nil && len(problems) > 0 {
		err = problems[0]
	}
	if err != nil && leader.Attempt == 1 {
		printError(fmt.Sprintf("%s: warning: %v; this task runs without those rules", cordon.NodeName(), err))
	}
	return rules
}

// rulesForAgents returns the JSON of the rules that readRules has read. It returns "" if there are none, or if the
// agents must read the files themselves.
func rulesForAgents(c *cli.Context) string {
	if len(c.StringSlice("rules")) == 0 {
		return ""
	}
	userRules, _ := c.App.Metadata[userRulesKey].([]diagnose.UserRule)
	encoded, _ := json.Marshal(userRules) // A rule holds nothing that JSON cannot encode.
	if len(encoded) > maxSentRulesBytes {
		return ""
	}
	return string(encoded)
}

func readUserRules(c *cli.Context) ([]diagnose.UserRule, error) {
	flags := flagReader{context: c}
	var userRules []diagnose.UserRule
	for _, path := range flags.list("rules") {
		text, err := readRulesFile(path)
		if err != nil {
			return nil, fmt.Errorf("cannot read the rules in %s: %w", path, err)
		}
		userRules = append(userRules, diagnose.ParseUserRules(path, text)...)
	}
	return userRules, nil
}

func readRulesFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", errors.Unwrap(err) // The caller names the file.
	}
	defer file.Close()
	decoded := transform.NewReader(file, unicode.BOMOverride(transform.Nop))
	text, err := io.ReadAll(io.LimitReader(decoded, maxRulesBytes+1))
	if len(text) > maxRulesBytes {
		return "", fmt.Errorf("the file is larger than %d MiB", maxRulesBytes>>20)
	}
	return string(text), err
}
