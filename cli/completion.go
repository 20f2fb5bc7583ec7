package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

func completionCommand() *cli.Command {
	return &cli.Command{
		Name:        "completion",
		Usage:       "print the completions for a shell",
		UsageText:   "stepwatch completion bash|zsh|fish",
		Description: "For this shell only: source <(stepwatch completion bash)",
		Before:      atMostArguments(1),
		Action:      printCompletions,
	}
}

func printCompletions(c *cli.Context) error {
	var script string
	switch c.Args().First() {
	case "bash":
		script = bashCompletions(c.App.Commands)
	case "zsh":
		script = zshCompletions(c.App.Commands)
	case "fish":
		script = fishCompletions(c.App.Commands)
	default:
		return usageError(c.Command, errors.New("name the shell: bash, zsh or fish"))
	}
	_, err := fmt.Print(script)
	return err
}

// commandNames returns the names with spaces between them.
func commandNames(commands []*cli.Command) string {
	var names []string
	for _, command := range commands {
		names = append(names, command.Name)
	}
	return strings.Join(names, " ")
}

// flagCases is the body of a shell's case statement, which sets $flags by the first word of the command line. The
// case of "run" comes last and matches any word, since the word "run" may be left out.
func flagCases(commands []*cli.Command) string {
	var cases, runCase string
	for _, command := range commands {
		flags := "--help"
		for _, doc := range flagDocs(command) {
			flags += " --" + doc.name
		}
		if command.Name == runCommandName {
			runCase = fmt.Sprintf("    *) flags='%s' ;;\n", flags)
		} else {
			cases += fmt.Sprintf("    %s) flags='%s' ;;\n", command.Name, flags)
		}
	}
	return cases + runCase
}

func bashCompletions(commands []*cli.Command) string {
	return `_stepwatch() {
  local flags word=${COMP_WORDS[COMP_CWORD]}
  case ${COMP_WORDS[1]} in
` + flagCases(commands) + `  esac
  if [[ $word == -* ]]; then
    mapfile -t COMPREPLY < <(compgen -W "$flags" -- "$word")
  elif ((COMP_CWORD == 1)); then
    mapfile -t COMPREPLY < <(compgen -c -W '` + commandNames(commands) + `' -- "$word")
  else
    COMPREPLY=()
  fi
}
complete -o default -F _stepwatch stepwatch
`
}

func zshCompletions(commands []*cli.Command) string {
	return `#compdef stepwatch
_stepwatch() {
  local flags
  case $words[2] in
` + flagCases(commands) + `  esac
  if [[ $PREFIX == -* ]]; then
    compadd -- ${=flags}
  elif ((CURRENT == 2)); then
    compadd ` + commandNames(commands) + `
    _command_names -e
  else
    _files
  fi
}
if [[ $funcstack[1] == _stepwatch ]]; then _stepwatch; else compdef _stepwatch stepwatch; fi
`
}

func fishCompletions(commands []*cli.Command) string {
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", `\'`) + "'" }
	otherThanRun := slices.DeleteFunc(slices.Clone(commands), func(c *cli.Command) bool {
		return c.Name == runCommandName
	})
	var script strings.Builder
	complete := func(format string, args ...any) { fmt.Fprintf(&script, "complete -c stepwatch "+format+"\n", args...) }
	for _, command := range commands {
		complete("-n __fish_use_subcommand -a %s -d %s", command.Name, quote(command.Usage))
		condition := "__fish_seen_subcommand_from " + command.Name
		if command.Name == runCommandName {
			condition = "not __fish_seen_subcommand_from " + commandNames(otherThanRun)
		}
		for _, doc := range flagDocs(command) {
			var requiresValue string
			if doc.placeholder != "" {
				requiresValue = " -r"
			}
			complete("-n %s -l %s -d %s%s", quote(condition), doc.name, quote(doc.usage), requiresValue)
		}
	}
	return script.String()
}
