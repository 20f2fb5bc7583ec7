package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// moveFlagsFirst lets flags follow the arguments, as in "report DIR --json". The library stops at the first argument.
func moveFlagsFirst(command *cli.Command, args []string) []string {
	var flags, others []string
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "--":
			return slices.Concat(flags, []string{"--"}, others, args[i+1:])
		case !strings.HasPrefix(arg, "-") || arg == "-":
			others = append(others, arg)
		case !takesValue(command, strings.TrimLeft(arg, "-")):
			flags = append(flags, arg)
		case i+1 == len(args):
			return append(flags, arg) // The library will complain of the missing value.
		default:
			flags = append(flags, arg, args[i+1])
			i++
		}
	}
	return slices.Concat(flags, []string{"--"}, others)
}

func takesValue(command *cli.Command, name string) bool {
	return slices.ContainsFunc(command.Flags, func(flag cli.Flag) bool {
		_, isSwitch := flag.(*cli.BoolFlag)
		return !isSwitch && slices.Contains(flag.Names(), name)
	})
}

// usageError rewords the library's complaints about flags, and points to the command's help.
func usageError(command *cli.Command, err error) error {
	message := err.Error()
	help := "stepwatch " + command.Name + " --help"
	if name, isUnknown := strings.CutPrefix(message, "flag provided but not defined: -"); isUnknown {
		message = "unknown flag --" + name
		if meant := suggestName(name, flagNames(command)); meant != "" {
			return fmt.Errorf("%s; did you mean --%s? See %s", message, meant, help)
		}
	} else if name, lacksValue := strings.CutPrefix(message, "flag needs an argument: -"); lacksValue {
		message = "--" + name + " needs a value"
	}
	return errors.New(message + "; see " + help)
}

func flagNames(command *cli.Command) []string {
	var names []string
	for _, flag := range command.VisibleFlags() {
		names = append(names, flag.Names()[0])
	}
	return names
}

// atMostArguments rejects a command line with more than n arguments.
func atMostArguments(n int) cli.BeforeFunc {
	return func(c *cli.Context) error {
		if c.NArg() > n {
			return usageError(c.Command, fmt.Errorf("unexpected argument %q", c.Args().Get(n)))
		}
		return nil
	}
}
