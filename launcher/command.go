package launcher

import (
	"path/filepath"
	"slices"
	"strings"
)

const (
	// ContactVariable tells inner agents how to reach the leader. Open MPI carries variables that begin with OMPI_ to
	// other nodes, and does so over its own connection and not on ssh's command line.
	ContactVariable = "OMPI_STEPWATCH_CONTACT"
	// AgentFlag marks an agent that stepwatch has inserted into a command line. Without a contact, such an agent only
	// runs its command.
	AgentFlag = "agent"
)

// Host describes the stepwatch that is to run a command.
type Host struct {
	// Name is the name by which the scheduler knows the node.
	Name string
	// Stepwatch is the path of the stepwatch binary, or empty if that path is unknown.
	Stepwatch string
	// Environ is stepwatch's own environment, as os.Environ returns it.
	Environ []string
}

// Command is the user's command line, as understood for the launcher that it names.
type Command interface {
	// Traits says how the command behaves.
	Traits() Traits
	// ForAttempt returns the command line for an attempt that must stay off some nodes, and the variables to add to
	// the attempt's environment.
	ForAttempt(excludedNodes []string) (args, variables []string)
	// Warning says what stepwatch cannot watch under this command, and the remedy. It is empty if all is well.
	// Warning may spend up to a second on reading a file.
	Warning() string
	// CanExclude reports whether the command can still run if a total of this many nodes is excluded.
	CanExclude(nodes int) bool
	// ReportsKilledTask reports whether the command's output says that the task with this index was killed.
	ReportsKilledTask(output []string, task int) bool
}

// Traits says how a command behaves.
type Traits struct {
	// MayStartAgents is false for a trainer, which is neither a launcher of agents nor a script. A trainer is not
	// told the job's secret.
	MayStartAgents bool
	// MaySpanNodes means that the command may start processes on other nodes, whose agents need a TCP port.
	MaySpanNodes bool
	// TasksHaveAgents means that the command does nothing but start tasks, each under an agent.
	TasksHaveAgents bool
	// StartsTasksTogether means that all tasks start at once, so an agent that joins long after another is overdue.
	StartsTasksTogether bool
	// KillsTasksOnTERM means that the command answers TERM by killing its tasks at once. The tasks get time to save
	// only if their agents are signalled instead.
	KillsTasksOnTERM bool
}

// Parse finds the launcher that a command line names. args must not be empty.
func Parse(args []string, host Host) Command {
	for _, candidate := range launchers {
		if candidate.parseCommand == nil {
			continue
		}
		if command := candidate.parseCommand(args, host); command != nil {
			return command
		}
	}
	return Unchanged(args, host)
}

// Unchanged returns a command that runs as the user wrote it, whichever launcher it names.
func Unchanged(args []string, host Host) Command { return plainCommand{args: args, host: host} }

// plainCommand is a command line that needs no rewriting.
type plainCommand struct {
	args []string
	host Host
}

func (c plainCommand) Traits() Traits {
	return Traits{MayStartAgents: !isTrainer(c.args[0]), MaySpanNodes: maySpanNodes(c.args, c.host)}
}

func (c plainCommand) ForAttempt([]string) (args, variables []string) { return c.args, nil }
func (plainCommand) Warning() string                                  { return "" }
func (plainCommand) CanExclude(int) bool                              { return false }
func (plainCommand) ReportsKilledTask([]string, int) bool             { return false }

func isTrainer(program string) bool {
	name := filepath.Base(program)
	return strings.HasPrefix(name, "python") || slices.Contains([]string{"torchrun", "accelerate", "deepspeed"}, name)
}

// maySpanNodes looks beyond the first word, because a script or a wrapper may start the launcher.
func maySpanNodes(args []string, host Host) bool {
	return slurmMaySpanNodes(args, host.Environ) || mpirunMaySpanNodes(args, host)
}
