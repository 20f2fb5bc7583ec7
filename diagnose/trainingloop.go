package diagnose

// This file tells from a stack, and from the source files on it, whether a process has reached its training loop. That
// ends the start-up of a job whose steps cannot be counted.

import (
	"path"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/probes/stacks"
)

var (
	trainingFunction = lazy.Compile(`^(?:backward|_engine_run_backward|train(?:ing)?_step|train_(?:one_)?epoch)$`)
	// trainingCall matches a statement that computes gradients or updates weights.
	trainingCall = lazy.Compile(`\.(?:backward|step)\(|\b(?:\w*train(?:ing)?_(?:one_)?(?:step|epoch)\w*|` +
		`train_on_batch|apply_updates|apply_gradients|value_and_grad|jax\.grad)\(`)
	loopHeader = lazy.Compile(`^(?:for|while)\b`)
	// loopOverSteps matches the header of a loop that counts steps or epochs.
	loopOverSteps = lazy.Compile(`^for (?:\w+_)?(?:step|epoch)(?:_\w+)? in .*(?:range|count)\(|` +
		`^while [\w.]*(?:step|epoch)s? *<`)
	calledName = lazy.Compile(`(\w+)\(`)
)

// IsInTrainingLoop reports whether a frame runs a training loop, or a step of one. readSource returns the lines of a
// file, or nil.
func IsInTrainingLoop(frame stacks.Frame, readSource func(file string) []string) bool {
	switch {
	case !isPython(frame):
		return false
	case trainingFunction.Matches(frame.Function), path.Base(frame.File) == "training_epoch_loop.py":
		return true
	}
	return pythonSource(readSource(frame.File)).isInTrainingLoop(frame.Line - 1)
}

// pythonSource holds the lines of a Python file. Its blocks are found by their indentation alone.
type pythonSource []string

// isInTrainingLoop reports whether one of the loops around a line, within that line's function, trains.
func (s pythonSource) isInTrainingLoop(index int) bool {
	if index < 0 || index >= len(s) {
		return false
	}
	innerIndent := len(s[index]) + 1
	for ; index >= 0; index-- {
		statement, indent := s.statement(index)
		if statement == "" || indent >= innerIndent {
			continue
		}
		innerIndent = indent
		if strings.HasPrefix(statement, "def ") {
			return false
		}
		if loopOverSteps.Matches(statement) || loopHeader.Matches(statement) && s.trains(s.ownStatements(index)) {
			return true
		}
	}
	return false
}

// trains reports whether some statements train, by themselves or through a function of the same file.
func (s pythonSource) trains(statements string) bool {
	if trainingCall.Matches(statements) {
		return true
	}
	for _, call := range calledName().FindAllStringSubmatch(statements, -1) {
		isDefinition := func(line string) bool { return strings.HasPrefix(strings.TrimSpace(line), "def "+call[0]) }
		if index := slices.IndexFunc(s, isDefinition); index >= 0 && trainingCall.Matches(s.ownStatements(index)) {
			return true
		}
	}
	return false
}

// ownStatements returns the body of the block that begins at a line. It leaves out the loops within that body, because
// a loop over seeds or folds may set up one training after another.
func (s pythonSource) ownStatements(header int) string {
	const noInnerLoop = -1
	_, headerIndent := s.statement(header)
	innerLoopIndent := noInnerLoop
	var body []string
	for index := header + 1; index < len(s); index++ {
		statement, indent := s.statement(index)
		switch {
		case statement == "", innerLoopIndent != noInnerLoop && indent > innerLoopIndent:
		case indent <= headerIndent:
			return strings.Join(body, "\n")
		case loopHeader.Matches(statement):
			innerLoopIndent = indent
		default:
			innerLoopIndent = noInnerLoop
			body = append(body, statement)
		}
	}
	return strings.Join(body, "\n")
}

// statement returns a line without its indentation. The text is empty for a line whose indentation means nothing: a
// blank line, a comment, or a closing bracket.
func (s pythonSource) statement(index int) (text string, indent int) {
	text = strings.TrimLeft(s[index], " \t")
	indent = len(s[index]) - len(text)
	text = strings.TrimSpace(text)
	if text == "" || strings.ContainsAny(text[:1], "#)]}") {
		return "", indent
	}
	return text, indent
}
