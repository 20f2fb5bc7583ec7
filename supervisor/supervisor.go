// Package supervisor is the event loop of a run. It hands what the nodes report to the machine, and carries out the
// machine's effects. The loop never waits: whatever takes time runs on a goroutine, and posts its result back. The
// loop decides by itself only where the machine cannot: it ends a run whose launch stays blocked (launch.go), or in
// which a panic has left no job to watch (panics.go).
//
// Begin with loop.go. One stall then goes through progress.go, look.go, incident.go, attempt.go and launch.go. A
// stepwatch that is not the leader of its job runs agent.go instead.
package supervisor

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/output"
)

const (
	// ExitOwnError is the exit code for a failure of stepwatch itself.
	ExitOwnError = 125
	// flushTimeout is how long the end of a run waits for a disk, or for the reader of our messages.
	flushTimeout = 5 * time.Second
)

// Config is all that a user can set.
type Config struct {
	Cluster cluster.Config
	Machine machine.Config
	Cordon  cordon.Config
	// BudgetName tells this run's restart budget from the others of the same job. If BudgetName is empty, the budget
	// is not stored.
	BudgetName string
	// IsRerun means that an earlier run of the same job may have stored the budget.
	IsRerun bool
	// RequeueBefore is the time before Slurm's time limit at which the job is asked to save, or 0.
	RequeueBefore time.Duration
	// SaveSignal is the signal of --save-signal, or 0 if the user has not chosen one.
	SaveSignal syscall.Signal
	// Warnings are about the flags, and are printed when the run begins.
	Warnings                    []string
	Commands                    UserCommands
	MetricsAddress, MetricsFile string
	// Dir is the run directory. If Dir is empty, the record goes into the state folder.
	Dir     string
	Verbose bool
}

// Run supervises a job to its end, and returns the exit code.
func Run(config Config) int {
	if err := node.Prepare(); err != nil {
		fmt.Fprintln(os.Stderr, "stepwatch:", err)
		return ExitOwnError
	}
	signals := make(chan os.Signal, 64)
	node.NotifySignals(signals)
	signal.Notify(signals, unix.SIGWINCH, unix.SIGCONT)
	// A closed stderr must not kill stepwatch. SIGPIPE is caught, because children would inherit an ignored signal.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)

	local := &config.Cluster.Node
	local.Stdout, local.Stderr = output.Sinks(1, 2)
	log := newLogger(local.Stderr.WriteMessage, config.Verbose)
	guard.ReportPanics(log.warn)

	if !config.Cluster.Role.Leads() {
		defer log.flush()
		return runAgent(config, signals, log)
	}
	r := newRun(config, signals, log)
	local.Warn = r.handleNodeWarning
	for _, warning := range config.Warnings {
		r.postWarning(warning)
	}
	code, _ := r.lead(leader{cluster.NewLeader(config.Cluster)})
	return code
}
