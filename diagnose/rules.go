package diagnose

import (
	"stepwatch/internal/lazy"
	"stepwatch/probes/stacks"
)

// Rules holds the tables by which evidence is read. Make one with NewRules. The tables never change afterwards, so a
// Rules is safe for concurrent use.
type Rules struct {
	// frameRules and errorRules are each tried in order, and the first match wins.
	frameRules []frameRule
	errorRules []errorRule
	patterns   patterns
	// cachedFrameRule is searchFrameRules behind a bounded cache. Every rank, and every level of a recursion, asks
	// about the same few frames.
	cachedFrameRule func(frameName) *frameRule
}

// NewRules returns the built-in rules. It is cheap, because each pattern is compiled only on its first use.
func NewRules() *Rules { return newRules(builtinFrameRules(), builtinErrorRules()) }

// newRules returns the rules with the given tables, and with an empty cache of their own.
func newRules(frameRules []frameRule, errorRules []errorRule) *Rules {
	rules := &Rules{frameRules: frameRules, errorRules: errorRules, patterns: builtinPatterns()}
	rules.cachedFrameRule = lazy.Memo(rules.searchFrameRules)
	return rules
}

// frameName is the part of a frame that a frameRule looks at.
type frameName struct {
	function string
	file     string
}

// frameRuleFor returns the first rule that matches a frame, or nil.
func (r *Rules) frameRuleFor(frame stacks.Frame) *frameRule {
	return r.cachedFrameRule(frameName{function: frame.Function, file: frame.File})
}

func (r *Rules) searchFrameRules(name frameName) *frameRule {
	for i, rule := range r.frameRules {
		if rule.file.Matches(name.file) && rule.function.Matches(name.function) {
			return &r.frameRules[i]
		}
	}
	return nil
}

// errorRuleFor returns the first rule that matches an error message. Any other message means a plain crash.
func (r *Rules) errorRuleFor(message string) errorRule {
	for _, rule := range r.errorRules {
		if rule.pattern.Matches(message) {
			return rule
		}
	}
	return errorRule{cause: Crash}
}
