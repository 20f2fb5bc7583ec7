package launcher

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/lazy"
)

var srun = launcher{
	hasName:           oneOf("srun"),
	neverARank:        true,
	startsRemoteRanks: true,
	parseCommand:      parseSrunCommand,
}

// srunCommand puts an agent before each task of srun, where that is safe.
type srunCommand struct {
	line srunLine
	host Host
}

func isSrun(program string) bool { return filepath.Base(program) == "srun" }

func parseSrunCommand(args []string, host Host) Command {
	if !isSrun(args[0]) {
		return nil
	}
	return srunCommand{line: parseSrunLine(args, host.Environ), host: host}
}

func (c srunCommand) Traits() Traits {
	return Traits{
		MayStartAgents:      true,
		MaySpanNodes:        maySpanNodes(c.line.args, c.host),
		TasksHaveAgents:     c.insertsAgent() || c.userWroteAgent(),
		StartsTasksTogether: true,
		KillsTasksOnTERM:    true,
	}
}

func (c srunCommand) ForAttempt(excludedNodes []string) (args, variables []string) {
	args = slices.Clone(c.line.args)
	if c.insertsAgent() || c.mountsStepwatch() && c.programIsStepwatch() {
		args = slices.Insert(args, c.line.programIndex, c.agentArgs()...)
		// srun would name a new job after the agent's shell, and not after the user's program.
		if !c.line.has("job-name") && !InSlurmJob(c.host.Environ) {
			variables = []string{"SLURM_JOB_NAME=" + filepath.Base(c.line.args[c.line.programIndex])}
		}
	}
	if c.mountsStepwatch() {
		var mountVariables []string
		args, mountVariables = c.withPyxisMount(args)
		variables = append(variables, mountVariables...)
	}
	if len(excludedNodes) > 0 {
		args = slices.Insert(args, 1, "--exclude="+strings.Join(excludedNodes, ","))
	}
	return args, variables
}

func (c srunCommand) Warning() string {
	reason, remedy := c.whyNoAgent()
	if reason == "" || c.line.startsNothing() || c.userWroteAgent() || c.multiProgFileHasAgent() {
		return ""
	}
	return fmt.Sprintf("warning: srun runs unchanged, because %s. No stepwatch runs beside its tasks, so %s; %s",
		reason, effectOfNoAgents, remedy)
}

func (c srunCommand) CanExclude(nodes int) bool {
	allocated := environment(c.host.Environ).numberOrZero("SLURM_JOB_NUM_NODES")
	needed := c.line.nodesNeeded()
	return needed != 0 && allocated-nodes >= needed
}

var killedTasksLine = lazy.Compile(`^srun: error: \S+: tasks? ([\d,-]+): (?:Killed|Out Of Memory)`)

func (srunCommand) ReportsKilledTask(output []string, task int) bool {
	for _, line := range output {
		match := killedTasksLine().FindStringSubmatch(line)
		if match != nil && slices.Contains(ParseRankList(match[1]), task) {
			return true
		}
	}
	return false
}

// insertsAgent reports whether stepwatch puts an agent before each task.
func (c srunCommand) insertsAgent() bool {
	reason, _ := c.whyNoAgent()
	return reason == "" && c.host.Stepwatch != "" && !c.line.startsNothing() && !c.userWroteAgent()
}

// whyNoAgent says why stepwatch cannot put an agent before the tasks, and what the user can do. Both results are
// empty if nothing stands in the way.
func (c srunCommand) whyNoAgent() (reason, remedy string) {
	const writeAgent = "write stepwatch before the tasks' command too"
	switch {
	case c.line.unknownOption != "":
		return "stepwatch cannot tell whether the option " + c.line.unknownOption + " takes a value", writeAgent
	case c.line.heterogeneous():
		return "it has several components", "write stepwatch before the command of each"
	case c.line.has("multi-prog"):
		return "--multi-prog takes its commands from a file", "write stepwatch before each command in that file"
	case c.line.has("bcast"):
		return "--bcast would copy the wrong program", "copy your program with sbcast, and leave --bcast out"
	case !c.line.exports(ContactVariable):
		return "--export does not pass stepwatch's variables to the tasks", "use --export=ALL"
	case c.line.has("container"):
		return "its container may have no shell", writeAgent
	case c.line.has("pty", "async"):
		return "its tasks have a terminal or outlive srun", writeAgent
	}
	return "", ""
}

// userWroteAgent reports whether the user has put stepwatch before the tasks' command.
func (c srunCommand) userWroteAgent() bool {
	args := c.line.args[max(c.line.programIndex, 1):]
	for i, arg := range args {
		if i > 0 && isOptionOfScript(args[:i]) {
			continue // This is a value, as in "train.py --project stepwatch --lr 1".
		}
		// An agent is followed by its command, which tells it from an argument such as "--out runs/stepwatch".
		hasCommand := i+1 < len(args) && !strings.HasPrefix(arg, "-")
		isStepwatch := strings.HasSuffix(arg, "stepwatch") || arg == c.host.Stepwatch
		inShellScript := strings.Contains(arg, "stepwatch ")
		if isStepwatch && hasCommand || inShellScript {
			return true
		}
	}
	return false
}

// isOptionOfScript reports whether the last of some words is an option that follows the name of a Python script.
func isOptionOfScript(words []string) bool {
	last := words[len(words)-1]
	isScript := func(word string) bool { return strings.HasSuffix(word, ".py") }
	return strings.HasPrefix(last, "-") && last != "--" && slices.ContainsFunc(words, isScript)
}

// programIsStepwatch reports whether the user has made stepwatch the first word of the tasks' command.
func (c srunCommand) programIsStepwatch() bool {
	program := c.line.args[c.line.programIndex]
	return c.userWroteAgent() && (filepath.Base(program) == "stepwatch" || program == c.host.Stepwatch)
}

// multiProgFileHasAgent reports whether the user has put stepwatch into the file of --multi-prog.
func (c srunCommand) multiProgFileHasAgent() bool {
	if !c.line.has("multi-prog") || c.line.programIndex == 0 {
		return false
	}
	return guard.WithTimeout(time.Second, false, func() bool {
		commands, _ := os.ReadFile(c.line.args[c.line.programIndex])
		return strings.Contains(string(commands), "stepwatch ")
	})
}
