package doctor

// This file finds a script in the user's command that would start the real training, and that doctor must not run.

import (
	"slices"
	"strings"

	"stepwatch/internal/guard"
	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
)

var (
	// allArguments matches the ways in which a shell script passes its arguments on.
	allArguments = lazy.Compile(`\$\{?[@*]`)
	// onlyReadsArguments matches a line that prints, parses or stores the arguments, and does not run them.
	onlyReadsArguments = lazy.Compile(`^\s*(?:echo|printf|for|case|if|set|logger)\b|=["($]*\$\{?[@*]|getopt`)
	shellComment       = lazy.Compile(`(?m)(^|\s)#.*`)
	shellShebang       = lazy.Compile(`^#!.*sh\b`)
)

// findTrainingScript returns a shell script in the command that may start a training of its own, or "".
func findTrainingScript(command []string) string {
	start := findTrainingInCommand(command)
	for i, word := range command[:start] {
		previous := command[max(i-1, 0)]
		if strings.HasSuffix(previous, "prolog") || strings.HasSuffix(previous, "epilog") {
			continue
		}
		isValue := strings.HasPrefix(previous, "--") && previous != "--" && !strings.Contains(previous, "=")
		isInline := previous == "-c" && i > 1 && strings.HasSuffix(command[i-2], "sh")
		text := word
		if !isInline {
			text = guard.WithTimeout(checkTimeout, "", func() string { return readShellScript(word) })
		}
		// The tiny job follows this script on the command line, so a script that ignores its arguments never starts it.
		mayTrain := text != "" && !isValue || runsPython(text)
		if mayTrain && !runsArguments(text) {
			return word
		}
	}
	return ""
}

// runsPython reports whether a line of a script runs a Python program.
func runsPython(script string) bool {
	return slices.ContainsFunc(linesOf(script), func(line string) bool { return len(trainingIn(line)) > 0 })
}

// runsArguments reports whether a line of a script runs the script's arguments as a command.
func runsArguments(script string) bool {
	return slices.ContainsFunc(linesOf(script), func(line string) bool {
		// A Python that gets nothing but flags and the script's arguments runs the tiny job, or fails on its words.
		training := trainingIn(line)
		afterInterpreter := training[min(len(interpreterFor(training, "")), len(training)):]
		hasOwnProgram := len(training) > 0 && (len(afterInterpreter) == 0 || !allArguments.Matches(afterInterpreter[0]))
		return allArguments.Matches(line) && !hasOwnProgram && !onlyReadsArguments.Matches(line)
	})
}

// linesOf returns a script's commands without comments, with continued lines joined.
func linesOf(script string) []string {
	script = strings.ReplaceAll(shellComment().ReplaceAllString(script, ""), "\\\n", " ")
	return strings.FieldsFunc(script, func(r rune) bool { return r == '\n' || r == ';' })
}

// trainingIn returns the words of a line from its Python program on.
func trainingIn(line string) []string {
	words := shellWord().FindAllString(line, -1)
	return words[findTraining(words):]
}

// readShellScript returns "" for a file that is not a short shell script.
func readShellScript(path string) string {
	text := proc.ReadScript(path)
	if !strings.HasSuffix(path, ".sh") && !shellShebang.Matches(text) {
		return ""
	}
	return text
}
