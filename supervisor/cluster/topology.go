package cluster

// This file shows how each of the four topologies makes its leader, starts an attempt and ends one.
//
//   - OneNode, as in "stepwatch python train.py". The leader's only member is its own node.
//   - InnerAgents, as in "stepwatch srun python train.py". The leader's command starts agents for each attempt.
//   - Peers, as in "srun stepwatch python train.py". The user's launcher starts all stepwatches, and the first leads.
//   - Leaderless. An agent that has lost its leader watches its own node, and never restarts.

import (
	"cmp"
	"crypto/rand"
	"errors"
	"os"
	"time"

	"stepwatch/internal/secret"
	"stepwatch/launcher"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

// launcherExitTimeout is how long a launcher gets to exit by itself once its agents have been dismissed.
const launcherExitTimeout = 3 * time.Second

// NewLeader returns a leader that must be checked before its first launch.
func NewLeader(config Config) *Leader {
	binary, _ := os.Executable() // Without the path, no agent is inserted into the command.
	host := launcher.Host{Name: config.Node.Name, Stepwatch: binary, Environ: os.Environ()}
	command := launcher.Parse(config.Node.Command, host)
	topology := membership.OneNode
	switch {
	case config.Role.Peers:
		topology = membership.Peers
		command = launcher.Unchanged(config.Node.Command, host)
	case command.Traits().MayStartAgents:
		topology = membership.InnerAgents
	}
	config.Node.OnlyLaunches = command.Traits().TasksHaveAgents
	config.Node.StartsRemoteTasks = !config.Role.Peers && command.Traits().MaySpanNodes
	config.Node.SpansNodes = config.Role.hasPeersOnOtherNodes()

	contact := Contact{Secret: cmp.Or(os.Getenv(SecretVariable), rand.Text()), Flags: config.Flags}
	if config.WarmRestart {
		contact.StandbyKey = config.standbyKey()
	}
	own := node.NewLocalService(config.withStandby(contact.StandbyKey), config.Role.Peers)
	l := newLeader(config, topology, command, binary, own)
	l.contact = contact
	secret.ForThisProcess().Learn(l.contact.Secret)
	return l
}

// Alone returns a leader for the agent's own node. That leader takes over the running attempt, and starts no other.
func (a *Agent) Alone() *Leader {
	command := launcher.Unchanged(a.config.Node.Command, launcher.Host{})
	l := newLeader(a.config, membership.Leaderless, command, "", a.own)
	l.leaderExited = a.leaderExited
	return l
}

// start starts the attempt's commands. If the attempt cannot begin, start returns the exit code for that error too.
func (a *Attempt) start() (exitCode int, err error) {
	l := a.leader
	if a.number == 1 && l.topology != membership.Leaderless {
		l.hostStandbys()
	}
	switch l.topology {
	case membership.OneNode:
		return l.own.Start(a.number, l.config.Node.Command, node.LaunchVariables(a.cold))
	case membership.InnerAgents:
		return a.startLauncher()
	case membership.Peers:
		a.startPeers()
	case membership.Leaderless: // The command is running already.
	}
	return 0, nil
}

// startLauncher starts a command that may start agents, and tells those agents how to join.
func (a *Attempt) startLauncher() (exitCode int, err error) {
	l := a.leader
	l.listening.Do(l.listenForInnerAgents)
	args, variables := l.command.ForAttempt(l.ReplacedNodes())
	variables = append(variables, node.LaunchVariables(a.cold)...)
	if l.imageLacksShell.Load() {
		variables = append(variables, node.NoShellVariable+"=1")
	}
	if a.number == 1 {
		if warning := l.command.Warning(); warning != "" {
			l.config.Node.Warn(errors.New(warning))
		}
	}
	return l.own.Start(a.number, args, append(variables, l.contact.variable(a.number)))
}

// startPeers starts the leader's own command, and tells the peers to start theirs. A command that cannot start counts
// as that node's failure, so that the peers hear of the failure.
func (a *Attempt) startPeers() {
	l := a.leader
	l.listening.Do(l.listenForPeers)
	if a.number == 1 && l.startupFault.Found() {
		l.own.RecordFailedLaunch(a.number, machine.ExitCordoned, l.startupFault)
		return
	}
	if _, err := l.own.Start(a.number, l.config.Node.Command, node.LaunchVariables(a.cold)); err != nil {
		l.config.Node.Warn(err)
	}
	l.send(l.selectMembers((*membership.Roster).Agents), launchOrder(a.newCall()))
}

// Kill ends the attempt's processes on all nodes. AwaitResult tells when they are gone.
func (a *Attempt) Kill(options KillOptions) {
	l := a.leader
	var isCurrent, hasAgents, hasInnerAgents bool
	var workers []*member
	l.locked(func() {
		isCurrent = l.attempt == a
		l.handle(membership.KillBegan{Attempt: a.number})
		workers = l.membersFor(l.membership.ToKill(options.Leftovers))
		hasAgents = len(l.membership.Agents()) > 0
		hasInnerAgents = l.membership.HasInnerAgents()
	})
	if !isCurrent {
		return
	}

	kill := node.KillCall{Call: a.newCall(), Leftovers: options.Leftovers, DumpKernels: options.DumpKernels}
	if hasAgents { // Without agents, the incident has all stacks.
		kill.RunDir = options.RunDir
	}
	l.sendAndWait(workers, orderTimeout, killOrder(kill))
	if hasInnerAgents {
		a.endInnerAgents(workers, options)
	}
}

// endInnerAgents follows the kill of the agents' processes. The agents end with their launcher, so their nodes are
// probed first, and the launcher is ended last.
func (a *Attempt) endInnerAgents(agents []*member, options KillOptions) {
	l := a.leader
	l.await(func() bool { return allDone(agents) })
	a.probeWorkers(options.Cause, options.Stepped)
	forEach(agents, func(_ int, agent *member) {
		agent.dismissal.Do(func() { a.dismiss(agent) })
	})

	own := l.ownMember
	dismissedAt := time.Now()
	l.await(func() bool { return own.state.Report.CommandExited || time.Since(dismissedAt) > launcherExitTimeout })
	l.locked(func() {
		if !own.state.Report.CommandExited {
			l.handle(membership.LauncherKilled{Attempt: a.number})
		}
	})
	l.sendAndWait([]*member{own}, orderTimeout, killOrder(node.KillCall{Call: a.newCall(), Leftovers: true}))
}

// Release leaves the remaining processes running. Agents and peers release their own as their commands exit.
func (a *Attempt) Release() {
	if a.leader.topology != membership.Peers {
		a.leader.send([]*member{a.leader.ownMember}, releaseOrder(a.newCall()))
	}
}
