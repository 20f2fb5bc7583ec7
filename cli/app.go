// Package cli turns command lines into calls. Main is the program's entry point, and each command has a file.
package cli

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/proc"
	"stepwatch/probes/inspect"
	"stepwatch/supervisor"
)

// exitOwnError is the exit code for a usage error, and for a failure of stepwatch itself.
const exitOwnError = supervisor.ExitOwnError

// exitCode is the error by which a command ends with a code and no message. It is not a cli.ExitCoder, because the
// library would then exit by itself.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

// errorList is several errors, of which each is printed on a line of its own.
type errorList []error

func (l errorList) Error() string { return errors.Join(l...).Error() }

// Main runs the program and returns its exit code. stepwatch starts itself under other names for its helper
// processes, so args[0] says whether this process is the keeper or a helper of package inspect. sw-guard and sw-relay
// never get here, since init functions in packages proc and output take them over. The witness runs no Go code at all.
func Main(args []string) int {
	time.AfterFunc(time.Second, proc.DropCodePages) // Any process that lasts this long is done with its start-up code.
	var err error
	runHelper := inspect.Roles[args[0]]
	switch {
	case runHelper != nil:
		proc.BecomeHelper(args[0])
		err = runHelper()
	case args[0] == proc.KeeperName:
		err = proc.PrepareKeeper()
		if err == nil {
			err = proc.KeeperMain(args[1:])
		}
	default:
		err = dispatch(args[1:])
	}
	if err == nil {
		return 0
	}
	if code, isCode := errors.AsType[exitCode](err); isCode {
		return int(code)
	}
	problems, isList := errors.AsType[errorList](err)
	if !isList {
		problems = errorList{err}
	}
	for _, problem := range problems {
		printError(problem.Error())
	}
	return exitOwnError
}

// dispatch runs the command that the first argument names. If that names none, the arguments are those of "run".
func dispatch(args []string) error {
	app := newApp()
	// Only the very first word can name a command. The library would find one after flags and "--" too.
	var first string
	if len(args) > 0 {
		first = args[0]
	}
	command := app.Command(first)
	switch {
	case first == "--man":
		_, err := fmt.Print(manPage(app.Commands))
		return err
	case first == "--version":
		_, err := fmt.Println(app.Name, version())
		return err
	case first == "help" && len(args) == 2 && app.Command(args[1]) != nil:
		args = []string{args[1], "--help"}
	case first == "help" || first == "--help" || first == "-h":
		args = []string{"--help"}
	case command == nil:
		if meant := commandMeantBy(app, first); meant != "" {
			printError(fmt.Sprintf("%s: command not found; did you mean stepwatch %s?", first, meant))
			return exitCode(proc.ExitNotFound)
		}
		args = append([]string{runCommandName}, args...)
	case isShadowedByProgram(command):
		args = append([]string{runCommandName}, args...)
	case command.Name != runCommandName && command.Name != doctorCommandName: // These two end in a user's command.
		args = append([]string{first}, moveFlagsFirst(command, args[1:])...)
	}
	return app.Run(append([]string{app.Name}, args...))
}

// isShadowedByProgram reports whether a program on the PATH has this command's name, and must be supervised instead.
// Only "runs" is affected. The first release lacked that command, so "stepwatch runs" may already start a user's
// program.
func isShadowedByProgram(command *cli.Command) bool {
	return command.Name == runsCommandName && proc.IsOnPath(command.Name)
}

// commandMeantBy returns the command of which a word is a misspelling, unless that word names a program. Such a typo
// must not be recorded as a run, which would then be the user's latest.
func commandMeantBy(app *cli.App, word string) string {
	for _, command := range app.Commands {
		if command.Name == runCommandName || strings.ContainsAny(word, "/.") || !isMisspelt(word, command.Name) {
			continue
		}
		if !proc.IsOnPath(word) {
			return command.Name
		}
	}
	return ""
}

func newApp() *cli.App {
	app := &cli.App{
		Name: "stepwatch",
		Commands: []*cli.Command{
			runCommand(), runsCommand(), statusCommand(), reportCommand(), dumpCommand(), restartCommand(),
			analyzeCommand(), probeCommand(), nodesCommand(), beatCommand(), doctorCommand(), demoCommand(),
			completionCommand(),
		},
		HideHelpCommand:           true,
		DisableSliceFlagSeparator: true,
		CustomAppHelpTemplate:     overview,
		ExitErrHandler:            func(*cli.Context, error) {},
	}
	for _, command := range app.Commands {
		command.HideHelpCommand = true // Otherwise a job could not be called "help".
		command.OnUsageError = func(_ *cli.Context, err error, _ bool) error { return usageError(command, err) }
		// The library hands this "template" to the printer below, which finds the command by it.
		command.CustomHelpTemplate = command.Name
	}
	libraryPrinter := cli.HelpPrinter
	cli.HelpPrinter = func(w io.Writer, template string, data any) {
		if command := app.Command(template); command != nil {
			fmt.Fprint(w, commandHelp(command))
		} else {
			libraryPrinter(w, template, data)
		}
	}
	return app
}
