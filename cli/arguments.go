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
		if similar := similarFlag(command, name); similar != "" {
			return fmt.Errorf("%s; did you mean %s? See %s", message, similar, help)
		}
	} else if name, lacksValue := strings.CutPrefix(message, "flag needs an argument: -"); lacksValue {
		message = "--" + name + " needs a value"
	}
	return errors.New(message + "; see " + help)
}

// similarFlag returns the library's suggestion, with its dashes, if that begins with the same letter as name.
func similarFlag(command *cli.Command, name string) string {
	suggestion := cli.SuggestFlag(command.VisibleFlags(), name, true)
	if name == "" || !strings.HasPrefix(suggestion, "--"+name[:1]) {
		return ""
	}
	return suggestion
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
