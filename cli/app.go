// Package cli turns command lines into calls. It has one file for each command.
package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/proc"
	"stepwatch/probes/inspect"
	"stepwatch/report"
)

// exitOwnError is the exit code for a usage error, and for a failure of ours.
const exitOwnError = 125

// exitCode is a command's way to end with a code and no message. It is not a cli.ExitCoder, for which
// the library would exit by itself.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

// Main runs the program, in one of its helper roles or as the user's command, and returns its exit code.
func Main(args []string) int {
	time.AfterFunc(time.Second, proc.DropCodePages) // in whatever role lasts that long
	var err error
	switch role := inspect.Roles[args[0]]; {
	case role != nil:
		proc.BecomeHelper(args[0])
		err = role()
	case args[0] == proc.KeeperName:
		err = proc.PrepareKeeper()
		if err == nil {
			err = proc.Keep(args[1:])
		}
	default:
		err = dispatch(args[1:])
	}
	if code, ok := errors.AsType[exitCode](err); ok || err == nil {
		return int(code)
	}
	fmt.Fprintln(os.Stderr, "stepwatch:", report.Plain(err.Error()))
	return exitOwnError
}

func dispatch(args []string) error {
	run := runCommand()
	app := &cli.App{
		Name: "stepwatch",
		Commands: []*cli.Command{
			run, statusCommand(), reportCommand(), dumpCommand(), restartCommand(), analyzeCommand(), probeCommand(), nodesCommand(),
			beatCommand(), doctorCommand(), demoCommand(), completionCommand(),
		},
		HideHelpCommand: true, DisableSliceFlagSeparator: true, CustomAppHelpTemplate: overview,
		ExitErrHandler: func(*cli.Context, error) {},
	}
	for _, command := range app.Commands {
		command.HideHelpCommand = true            // or a job could not be called "help"
		command.CustomHelpTemplate = command.Name // see below
		command.OnUsageError = func(_ *cli.Context, err error, _ bool) error { return usageError(command, err) }
	}

	library := cli.HelpPrinter
	cli.HelpPrinter = func(w io.Writer, template string, data any) {
		if command := app.Command(template); command != nil {
			fmt.Fprint(w, helpOf(command))
		} else {
			library(w, template, data)
		}
	}

	// Only the very first word can name a command. The library would find one after flags and "--" too.
	first := ""
	if len(args) > 0 {
		first = args[0]
	}
	switch command := app.Command(first); {
	case first == "--man":
		_, err := fmt.Print(manual(app.Commands))
		return err
	case first == "--version":
		_, err := fmt.Println(app.Name, version())
		return err
	case first == "help" || first == "--help" || first == "-h":
		args = []string{"--help"}
	case command == nil:
		args = append([]string{run.Name}, args...)
	case command != run:
		args = append([]string{first}, flagsFirst(command, args[1:])...)
	}
	return app.Run(append([]string{app.Name}, args...))
}

// flagsFirst lets flags follow the arguments, as in "report DIR --json".
func flagsFirst(command *cli.Command, args []string) []string {
	var flags, rest []string
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "--":
			return slices.Concat(flags, []string{"--"}, rest, args[i+1:])
		case !strings.HasPrefix(arg, "-") || arg == "-":
			rest = append(rest, arg)
		case takesValue(command, strings.TrimLeft(arg, "-")):
			if i++; i == len(args) {
				return append(flags, arg) // for the library to complain of
			}
			flags = append(flags, arg, args[i])
		default:
			flags = append(flags, arg)
		}
	}
	return slices.Concat(flags, []string{"--"}, rest)
}

func takesValue(command *cli.Command, name string) bool {
	return slices.ContainsFunc(command.Flags, func(flag cli.Flag) bool {
		_, isSwitch := flag.(*cli.BoolFlag)
		return !isSwitch && slices.Contains(flag.Names(), name)
	})
}

func usageError(command *cli.Command, err error) error {
	message := err.Error()
	if name, unknown := strings.CutPrefix(message, "flag provided but not defined: -"); unknown {
		message = "unknown flag --" + name
		if near := cli.SuggestFlag(command.VisibleFlags(), name, true); near != "" && near[2] == (name + " ")[0] {
			message += "; did you mean " + near + "?"
		}
	} else if name, bare := strings.CutPrefix(message, "flag needs an argument: -"); bare {
		message = "--" + name + " needs a value"
	}
	return errors.New(strings.Replace(message+"; see", "?; see", "? See", 1) + " stepwatch " + command.Name + " --help")
}

// atMost rejects a command line with more than n arguments.
func atMost(n int) cli.BeforeFunc {
	return func(c *cli.Context) error {
		if c.NArg() > n {
			return usageError(c.Command, fmt.Errorf("unexpected argument %q", c.Args().Get(n)))
		}
		return nil
	}
}

func jsonFlag() cli.Flag {
	return &cli.BoolFlag{Name: "json", Usage: "print JSON", DisableDefaultText: true}
}

// show prints value as JSON if --json was given, and otherwise its text.
func show(c *cli.Context, value any, text func() string) error {
	if !c.Bool("json") {
		_, err := os.Stdout.WriteString(text())
		return err
	}
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", " ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
