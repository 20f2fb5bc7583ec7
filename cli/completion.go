package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"
)

func completionCommand() *cli.Command {
	return &cli.Command{
		Name: "completion", Usage: "print the completions for a shell", UsageText: "stepwatch completion bash|zsh|fish",
		Description: "For this shell only: source <(stepwatch completion bash)", Before: atMost(1),
		Action: func(c *cli.Context) error {
			script, known := map[string]func([]*cli.Command) string{"bash": forBash, "zsh": forZsh, "fish": forFish}[c.Args().First()]
			if !known {
				return usageError(c.Command, errors.New("name the shell: bash, zsh or fish"))
			}
			_, err := fmt.Print(script(c.App.Commands))
			return err
		},
	}
}

// flagCases is the body of a case statement that sets flags for the first word. run, the first command, needs none.
func flagCases(commands []*cli.Command) (names, cases string) {
	for i, command := range commands {
		flags := []string{"--help"}
		for _, doc := range docsOf(command) {
			flags = append(flags, "--"+doc.name)
		}
		pattern := command.Name
		if i == 0 {
			pattern = "*"
		}
		names, cases = names+command.Name+" ", fmt.Sprintf("    %s) flags='%s' ;;\n", pattern, strings.Join(flags, " "))+cases
	}
	return strings.TrimSpace(names), cases
}

func forBash(commands []*cli.Command) string {
	names, cases := flagCases(commands)
	return `_stepwatch() {
  local flags word=${COMP_WORDS[COMP_CWORD]}
  case ${COMP_WORDS[1]} in
` + cases + `  esac
  if [[ $word == -* ]]; then
    mapfile -t COMPREPLY < <(compgen -W "$flags" -- "$word")
  elif ((COMP_CWORD == 1)); then
    mapfile -t COMPREPLY < <(compgen -c -W '` + names + `' -- "$word")
  else
    COMPREPLY=()
  fi
}
complete -o default -F _stepwatch stepwatch
`
}

func forZsh(commands []*cli.Command) string {
	names, cases := flagCases(commands)
	return `#compdef stepwatch
_stepwatch() {
  local flags
  case $words[2] in
` + cases + `  esac
  if [[ $PREFIX == -* ]]; then
    compadd -- ${=flags}
  elif ((CURRENT == 2)); then
    compadd ` + names + `
    _command_names -e
  else
    _files
  fi
}
if [[ $funcstack[1] == _stepwatch ]]; then _stepwatch; else compdef _stepwatch stepwatch; fi
`
}

func forFish(commands []*cli.Command) (script string) {
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", `\'`) + "'" }
	names, _ := flagCases(commands[1:])
	for i, command := range commands {
		script += fmt.Sprintf("complete -c stepwatch -n __fish_use_subcommand -a %s -d %s\n", command.Name, quote(command.Usage))
		condition := "__fish_seen_subcommand_from " + command.Name
		if i == 0 {
			condition = "not __fish_seen_subcommand_from " + names
		}
		for _, doc := range docsOf(command) {
			script += fmt.Sprintf("complete -c stepwatch -n %s -l %s -d %s%s\n", quote(condition), doc.name, quote(doc.usage), map[bool]string{true: " -r"}[doc.value != ""])
		}
	}
	return script
}
