package cli

import (
	"encoding/json"
	"fmt"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/cluster"
)

const (
	// maxSentRulesBytes bounds the rules that a leader sends to its agents. They travel in a variable, which Linux
	// limits to 128 KiB, and quoting can double their size.
	maxSentRulesBytes = 32 << 10
	// userRulesKey names the rules of --rules, both in the app's metadata and among the flags that a leader sends.
	userRulesKey = "user-rules"
)

func rulesFlag(category flagCategory) cli.Flag {
	return category.repeatable("rules", "add your own rules for errors, progress lines and waits from `FILE`")
}

// readRules is loadSettings and compileRules for a command that has no other setting than its rules.
func readRules(c *cli.Context) (*diagnose.Rules, error) {
	if err := loadSettings(c, "rules"); err != nil {
		return nil, err
	}
	return compileRules(c)
}

// compileRules returns the built-in rules, with those of --rules and of the config file in front of them.
func compileRules(c *cli.Context) (*diagnose.Rules, error) {
	if leader := leaderOf(c); leader != nil || c.Bool(cluster.AgentFlag) {
		return compileAgentRules(c, leader), nil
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
	if hidden := len(problems) - maxShown; hidden > 0 {
		problems = append(problems[:maxShown], fmt.Errorf("%d more rules are bad", hidden))
	}
	return nil, errorList(problems)
}

// compileAgentRules is for an inner agent, which must not fail its task over a file that only the leader sees. leader
// is nil if srun has not passed the contact on.
func compileAgentRules(c *cli.Context, leader *cluster.Contact) *diagnose.Rules {
	if leader == nil {
		return diagnose.NewRules()
	}
	var userRules []diagnose.UserRule
	var err error
	hasOwnRules := len(appliedTo(c).inlineRules) > 0
	if sent := leader.Flags[userRulesKey]; len(sent) == 1 && isInherited(c, leader, "rules") && !hasOwnRules {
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

// rulesForAgents returns the JSON of the rules that compileRules has read. It returns "" if there are none, or if the
// agents must read the files themselves.
func rulesForAgents(c *cli.Context) string {
	userRules, _ := c.App.Metadata[userRulesKey].([]diagnose.UserRule)
	if len(userRules) == 0 && len(c.StringSlice("rules")) == 0 {
		return ""
	}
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
		text, err := readUserFile(path)
		if err != nil {
			return nil, fmt.Errorf("cannot read the rules in %s: %w", path, err)
		}
		userRules = append(userRules, diagnose.ParseUserRules(path, text)...)
	}
	return append(userRules, appliedTo(c).inlineRules...), nil
}
