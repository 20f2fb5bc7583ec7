package diagnose

// This file tells by names whether a job is evaluating or saving.

import (
	"path"

	"stepwatch/internal/lazy"
	"stepwatch/probes/stacks"
)

var (
	// evaluationOrSaveName matches the names that people give to such functions and phases.
	evaluationOrSaveName = lazy.Compile(`(?i)(?:^|[^a-z])(?:eval(?:s|uate|uating|uation)?|` +
		`val(?:id|idate|idating|idation)?|test(?:ing)?|sav(?:e|ing)|checkpoint(?:ing)?|ckpt|estimate_loss|` +
		`(?:dump|write|store|export)_(?:model|weights|params|state|snapshot))(?:[^a-z]|$)`)
	// mixedName matches the names that have such a word, and yet cover the training or a part of each step.
	mixedName = lazy.Compile(`(?i)(?:^|_)train(?:ing)?_(?:and|with|eval|val|test)|_and_train|maybe_log|` +
		`eval(?:uate)?_actions|forward`)
	// libraryEvaluationOrSave is stricter, because libraries validate arguments and checkpoint activations.
	libraryEvaluationOrSave = lazy.Compile(`^_?(?:evaluate|evaluation_loop|eval_model|(?:validation|prediction)_step|` +
		`save|save_(?:checkpoint|model|pretrained|state|file|weights))$`)
	wholeTrainingFunction = lazy.Compile(`^(?:train|fit)$`)
)

// NamesEvaluationOrSave reports whether the name of a phase, or of one of the user's functions, speaks of evaluating or
// of saving.
func NamesEvaluationOrSave(name string) bool {
	return name != "" && evaluationOrSaveName.Matches(name) && !mixedName.Matches(name)
}

// isEvaluatingOrSaving decides by the innermost frame whose name is recognised. Outer frames mislead: train() calls
// evaluate(), and a hyperparameter search may call train() from evaluate().
func (r *Rules) isEvaluatingOrSaving(thread stacks.Thread) bool {
	for _, frame := range filter(thread.Frames, isPython) {
		switch {
		case trainingFunction.Matches(frame.Function), wholeTrainingFunction.Matches(frame.Function):
			return false
		case r.isUserCode(frame) && NamesEvaluationOrSave(frame.Function):
			return true
		case libraryEvaluationOrSave.Matches(frame.Function), path.Base(frame.File) == "evaluation_loop.py":
			return true
		}
	}
	return false
}
