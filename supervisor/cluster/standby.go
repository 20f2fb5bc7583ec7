package cluster

// This file decides which process keeps a node's standby for --warm-restart. That process must outlast the attempts.
//
//   - A leader keeps the standby of its own node.
//   - Of the peers on a node, the first keeps the standby for all.
//   - Inner agents end with each attempt, and Slurm ends all that they leave behind. So their leader starts one more
//     Slurm step, which lasts for the run and has one stepwatch on each node that only keeps the standby.

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/node"
)

// standbyStepExitTimeout is how long the Slurm step of the standbys gets to end by itself.
const standbyStepExitTimeout = 3 * time.Second

// standbyAddress returns the abstract address of a node's standby host. key is the same for all stepwatches of a job.
func standbyAddress(key string) string {
	return "stepwatch-standby-host-" + cordon.Digest(key, cordon.NodeName(), os.Geteuid())
}

// standbyKey returns the key for standbyAddress. Peers work the key out, since they start before they have met.
func (c Config) standbyKey() string {
	switch {
	case c.Role.Outer != nil:
		return c.Role.Outer.StandbyKey
	case c.Role.Peers:
		return cordon.Digest(c.Role.ContactKey, os.Getenv("SLURM_JOB_ID"))
	}
	return rand.Text()
}

// withStandby returns the node's settings with the standby's address, if there are to be warm restarts.
func (c Config) withStandby(key string) node.Config {
	config := c.Node
	if c.WarmRestart {
		config.StandbyAddress = standbyAddress(key)
	}
	return config
}

// OnlyHostStandby is the whole work of a stepwatch in the Slurm step of the standbys.
func OnlyHostStandby(key string) error { return node.OnlyHostStandby(standbyAddress(key)) }

// StartNextCold keeps the next attempt from using the standbys.
func (l *Leader) StartNextCold() { l.nextIsCold.Store(true) }

// hostStandbys makes this process the host of its node's standby, or starts the Slurm step that has a host on each
// node. It is called before the first launch.
func (l *Leader) hostStandbys() {
	if !l.config.WarmRestart {
		return
	}
	key := l.contact.StandbyKey
	step, needsStep := launcher.StandbyStep(l.command, key)
	if !needsStep {
		l.atClose(node.HostStandby(standbyAddress(key)))
		return
	}
	input, inputEnd, err := os.Pipe()
	if err != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	guard.Go("keeping the standbys' Slurm step", func() {
		defer close(ended)
		defer input.Close()
		_, err := proc.Helper{Shell: step.Script, Args: step.Args, Stdin: input, Stdout: io.Discard}.Run(ctx)
		// A scheduler that ends the job ends this srun too, which then exits by the signal or with 128 plus its number.
		if code := proc.HelperExitCode(err); code > 0 && code < 128 && l.ctx.Err() == nil {
			l.config.Node.Warn(fmt.Errorf("warning: the Slurm step that keeps the standbys has ended: %w", err))
		}
	})
	l.atClose(func() {
		defer cancel()
		inputEnd.Close()
		select {
		case <-ended:
		case <-time.After(standbyStepExitTimeout):
		}
	})
}
