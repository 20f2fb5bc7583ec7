package cli

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/cluster"
)

const (
	// maxSentRulesBytes bounds the rules that a leader sends to its agents. They travel in a variable, which Linux
	// limits to 128 KiB, and quoting can double their size.
	maxSentRulesBytes = 32 << 10
	// fileRulesKey is an extra entry in Contact.Flags, as inlineRulesKey is. It has the rules of --rules, as JSON.
	fileRulesKey = "user-rules"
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
	userRules, err := readRuleFiles(c)
	if err != nil {
		return nil, err
	}
	rules, problems := diagnose.NewRules().With(append(userRules, loadedSettings(c).inlineRules...))
	if len(problems) == 0 {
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
	fileRules, areSent := decodeRules(leader.Flags[fileRulesKey])
	var err error
	if !areSent || !isInherited(c, leader, "rules") {
		fileRules, err = readRuleFiles(c)
	}
	inlineRules, _ := decodeRules(leader.Flags[inlineRulesKey])
	rules, problems := diagnose.NewRules().With(slices.Concat(fileRules, loadedSettings(c).inlineRules, inlineRules))
	if err == nil && len(problems) > 0 {
		err = problems[0]
	}
	if err != nil && leader.Attempt == 1 {
		printError(fmt.Sprintf("%s: warning: %v; this task runs without those rules", cordon.NodeName(), err))
	}
	return rules
}

// rulesForAgents returns the entries of Contact.Flags that carry the user's rules. If those of --rules are too many,
// they are left out, and the agents read the files themselves.
func rulesForAgents(c *cli.Context, rules *diagnose.Rules) map[string][]string {
	all := rules.UserRules()
	inlineRules := loadedSettings(c).inlineRules
	sent := map[string][]string{}
	if len(inlineRules) > 0 {
		sent[inlineRulesKey] = []string{encodeRules(inlineRules)}
	}
	if len(c.StringSlice("rules")) > 0 && len(encodeRules(all)) <= maxSentRulesBytes {
		sent[fileRulesKey] = []string{encodeRules(all[:len(all)-len(inlineRules)])}
	}
	return sent
}

func encodeRules(rules []diagnose.UserRule) string {
	encoded, _ := json.Marshal(rules) // A rule holds nothing that JSON cannot encode.
	return string(encoded)
}

func decodeRules(entry []string) (rules []diagnose.UserRule, areSent bool) {
	areSent = len(entry) == 1 && json.Unmarshal([]byte(entry[0]), &rules) == nil
	return rules, areSent
}

// readRuleFiles reads the files of --rules.
func readRuleFiles(c *cli.Context) ([]diagnose.UserRule, error) {
	flags := flagReader{context: c}
	var userRules []diagnose.UserRule
	for _, path := range flags.list("rules") {
		text, err := readUserFile(path)
		if err != nil {
			return nil, fmt.Errorf("cannot read the rules in %s: %w", path, err)
		}
		userRules = append(userRules, diagnose.ParseUserRules(path, text)...)
	}
	return userRules, nil
}
