package node

import (
	"os"
	"regexp"
	"runtime/debug"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/probes/health"
	"stepwatch/restart"
	"stepwatch/supervisor/output"
)

// Config says how to run and watch the job.
type Config struct {
	// Rules tell work from waiting, and say which lines of output are errors.
	Rules *diagnose.Rules
	// Name is the name by which the scheduler knows the node.
	Name string
	// Command is the user's command line.
	Command []string
	// RestartArgs has the words that later attempts add to Command.
	RestartArgs RestartArgs
	// Rank is the rank of a command whose variables give it none.
	Rank int
	// OnlyLaunches means that the command only starts tasks which have agents, as srun does. Those agents check the
	// health of their nodes, so this stepwatch checks nothing.
	OnlyLaunches bool
	// StartsRemoteTasks means that the command may start processes on other nodes.
	StartsRemoteTasks bool
	// SpansNodes means that the job has a stepwatch on another node, so the job may need the network.
	SpansNodes bool
	// Restarts is false if stepwatch only observes. Whatever else restarts the job must then stay switched on.
	Restarts bool

	// Inject loads the hook into the job's Python.
	Inject bool
	// CollectiveTimeout is the time to which the hook raises PyTorch's timeouts for collectives. 0 leaves them alone.
	CollectiveTimeout time.Duration
	// StandbyAddress is where the host of this node's standby listens. It is empty without --warm-restart.
	StandbyAddress string
	// RescuesTrainers is --rescue, and SavesBeforeTimeLimit means that --requeue-before is given.
	RescuesTrainers, SavesBeforeTimeLimit bool
	// DumpKernels arms CUDA's core dump, from which a kill learns the names of the running kernels.
	DumpKernels bool
	// Capture passes the job's output through stepwatch, which reads progress and errors from it.
	Capture bool
	// ProgressPattern matches further lines of output that count as steps. It may be nil.
	ProgressPattern *regexp.Regexp
	// ProgressFiles has the patterns of the files whose changes count as steps.
	ProgressFiles []string
	// Checkpoints has the patterns of --checkpoint.
	Checkpoints []string
	// Collect is the shell command of --collect, or empty.
	Collect string
	// Checks has the shell commands of --check.
	Checks []string
	// ChecksRunInContainer is as in health.Config.
	ChecksRunInContainer bool

	// KillAfter is the time between TERM and KILL.
	KillAfter time.Duration
	// ReapTimeout is the time between KILL and giving up on a process. For this and the timeouts below, 0 allows any
	// time.
	ReapTimeout time.Duration
	// ProbeTimeout bounds each probe, and each command of the user's.
	ProbeTimeout time.Duration
	// SaveTimeout bounds a rescue, and the wait for a checkpoint that is being written when the job is to be killed.
	SaveTimeout time.Duration

	// Stdout and Stderr are stepwatch's own output streams.
	Stdout, Stderr *output.Sink
	// Warn is told when a part of stepwatch fails. It is called on any goroutine, and must not block.
	Warn func(error)
}

// SaveTimeLimit returns --save-timeout as a time that can be waited for. A day stands in for no limit.
func (c *Config) SaveTimeLimit() time.Duration {
	if c.SaveTimeout == 0 {
		return 24 * time.Hour
	}
	return c.SaveTimeout
}

// RestartArgs describes --restart-args.
type RestartArgs struct {
	Words []string
	// AddOnThisNode is false for an inner agent, whose leader has added the words to the launcher's command line.
	AddOnThisNode bool
	// IsRequeued means that the job has run before this run, so even the first attempt gets the words.
	IsRequeued bool
}

// Node is this node, for the length of a run.
type Node struct {
	config  Config
	health  *health.Monitor
	history runHistory
}

// HealthWarning marks those of the errors given to Config.Warn that are about the node's health.
type HealthWarning struct{ error }

// Summary returns the warning without the word "warning".
func (w HealthWarning) Summary() string { return strings.TrimPrefix(w.Error(), "warning: ") }

// New returns a node. Call Check before the first launch.
func New(config Config) *Node {
	healthConfig := health.Config{Checks: config.Checks, Timeout: config.ProbeTimeout, SpansNodes: config.SpansNodes}
	healthConfig.ChecksRunInContainer = config.ChecksRunInContainer
	return &Node{
		config:  config,
		health:  health.New(healthConfig, func(err error) { config.Warn(HealthWarning{err}) }),
		history: runHistory{checkpointNames: restart.CheckpointNames{}},
	}
}

// Prepare readies this process to supervise, and must succeed before a job is started. Its error names a resource
// limit that is too low.
func Prepare() error { return proc.PrepareSupervisor() }

// ReleaseMemory gives this process's unused heap and code pages back to the kernel.
func ReleaseMemory() {
	debug.FreeOSMemory()
	proc.DropCodePages()
}

// Identity tells this process from any other that has the same pid. machineID names the running kernel and the pid
// namespace, and startTime is in clock ticks since boot.
func Identity() (machineID string, startTime uint64) {
	self, _ := proc.Find(os.Getpid())
	return proc.MachineID(), self.Start
}

// agentName is what ps shows for an agent that runs inside another stepwatch's job. The outer stepwatch leaves all the
// agent's descendants to the agent.
const agentName = "sw-agent"

// BecomeAgent marks this process as an agent inside another stepwatch's job.
func BecomeAgent() { proc.SetProcessName(agentName) }

func isAgent(p proc.Process) bool { return p.Name == agentName }
