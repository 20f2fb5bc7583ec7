package doctor

// This file puts the tiny job into a user's command. If the command names a training, the tiny job takes its place.

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// DefaultPython is the interpreter that runs where the user names none.
const DefaultPython = "python3"

var (
	interpreterName = lazy.Compile(`^(python|pypy)[\d.]*t?$`)
	// startupFlag matches the flags of Python that take no value, among them those that keep the hook from loading.
	startupFlag = lazy.Compile(`^-[BEIOPSbsu]+$`)
	// shellWord matches a word or an operator of a shell script.
	shellWord = lazy.Compile(`[^\s;&|()'"]+|[;&|\n]`)

	pythonLaunchers = []string{"torchrun", "accelerate", "deepspeed", "horovodrun", "fabric", "tune"}
	// optionsWithName may be followed by a name, such as that of an environment, which may well be "python".
	optionsWithName = []string{"-p", "--name", "-n", "--job-name", "-J", "--prefix"}
	// wordsBeforeName are always followed by such a name, as in "module load python".
	wordsBeforeName = []string{"--python", "load", "activate"}
)

func isInterpreter(word string) bool {
	return !strings.Contains(word, "=") && interpreterName.Matches(filepath.Base(word))
}

func isPythonProgram(word string) bool {
	return isInterpreter(word) || !strings.Contains(word, "=") && slices.Contains(pythonLaunchers, filepath.Base(word))
}

func isPythonFile(word string) bool {
	return strings.HasSuffix(word, ".py") && !strings.Contains(word, "=")
}

// findTraining returns the index of the word with which the training begins, or len(words).
func findTraining(words []string) int {
	for i, word := range words {
		isModuleOfUV := (word == "-m" || word == "--module") && slices.Contains(words[:i], "uv")
		if isModuleOfUV || isPythonFile(word) || isPythonProgram(word) && !isOnlyAName(words, i) {
			return i
		}
	}
	return len(words)
}

// isOnlyAName reports whether a word such as "python" names an image, a module or an environment, and no program. Where
// that is uncertain, the word counts as a program, since the training must never start.
func isOnlyAName(words []string, index int) bool {
	rest := words[index+1:]
	if len(rest) > 0 && isInterpreter(words[index]) && isPythonProgram(rest[0]) {
		return true
	}
	if index == 0 {
		return false
	}
	if !slices.Contains(optionsWithName, words[index-1]) {
		return slices.Contains(wordsBeforeName, words[index-1])
	}
	// In "time -p python train.py" the word is still the program.
	next := slices.IndexFunc(rest, func(word string) bool {
		return isPythonProgram(word) || isPythonFile(word) || word == "-m" || word == "-c"
	})
	return len(rest) == 0 || next >= 0 && isPythonProgram(rest[next])
}

// interpreterFor returns the words that start Python in the place of a training command, which may be empty. They keep
// the training's own interpreter and its flags. python is the value of --python, or empty.
func interpreterFor(training []string, python string) []string {
	switch {
	case len(training) > 0 && isInterpreter(training[0]):
		words := []string{cmp.Or(python, training[0])}
		for _, flag := range training[1:] {
			if !startupFlag.Matches(flag) {
				break
			}
			words = append(words, flag)
		}
		return words
	case len(training) > 0 && filepath.Base(filepath.Dir(training[0])) == "bin" && !isPythonFile(training[0]):
		return []string{cmp.Or(python, filepath.Join(filepath.Dir(training[0]), DefaultPython))}
	}
	return []string{cmp.Or(python, DefaultPython)}
}

// withJob returns the command that runs job, which is a value for Python's -c, through the user's command.
func withJob(command []string, python, job string) []string {
	start := findTrainingInCommand(command)
	if start < len(command) && isScript(command[start]) {
		return append(slices.Clone(command[:start]), scriptWithJob(command[start], python, job))
	}
	if start < len(command) && isPythonFile(command[start]) && python == "" && runsEntryPoint(command[:start]) {
		return slices.Concat(command[:start], []string{"-c", job}) // The image's entry point is its Python.
	}
	return slices.Concat(command[:start], interpreterFor(command[start:], python), []string{"-c", job})
}

// runsEntryPoint reports whether some words start a container's own program, as "apptainer run" does.
func runsEntryPoint(words []string) bool {
	runtime := slices.IndexFunc(words, func(word string) bool {
		return launcher.IsApptainer(word) || launcher.IsContainerClient(filepath.Base(word))
	})
	return runtime >= 0 && slices.Contains(words[runtime:], "run") && !slices.Contains(words, "uv")
}

// isScript reports whether a word is a shell script that names the training, as in bash -c 'cd src; python train.py'.
func isScript(word string) bool {
	words := shellWord().FindAllString(word, -1)
	isPath := strings.HasPrefix(word, "/") && isInterpreter(word)
	return len(words) > 1 && !isPath && findTraining(words) < len(words)
}

// findTrainingInCommand is findTraining for a command, one of whose words may be a script.
func findTrainingInCommand(command []string) int {
	start := findTraining(command)
	if script := slices.IndexFunc(command[:start], isScript); script >= 0 {
		return script
	}
	return start
}

// scriptWithJob replaces a script's text from the training on.
func scriptWithJob(script, python, job string) string {
	words := shellWord().FindAllString(script, -1)
	start := findTraining(words)
	offset := shellWord().FindAllStringIndex(script, -1)[start][0]
	return script[:offset] + strings.Join(interpreterFor(words[start:], python), " ") + ` -c "` + job + `"`
}
