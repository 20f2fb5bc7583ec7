package node

// This file lists a node's offers of a rescue, and takes one rank through its rescue.

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/record"
	"stepwatch/restart"
	"stepwatch/supervisor/heartbeat"
)

const (
	// rescueVariable tells the hook to offer a rescue for the trainers that it knows.
	rescueVariable = "STEPWATCH_RESCUE_TRAINERS"
	// rescueAnswerTimeout is how long a rank may take to receive a request.
	rescueAnswerTimeout = 5 * time.Second
	// firstCopyTimeout is how long a rank may take to read a few values from its GPU.
	firstCopyTimeout = 15 * time.Second
	// rescuePollPeriod is the interval between readings of a rank's progress with its rescue.
	rescuePollPeriod = 20 * time.Millisecond
)

// RescueOffers is the result of Service.BeginRescue.
type RescueOffers struct {
	Offers []restart.RescueOffer
	// StepsAtLastSave counts the steps from the start of the ranks to their last checkpoint that the hook has seen.
	StepsAtLastSave int64
	// AlreadyRescued means that these ranks have had their rescue.
	AlreadyRescued bool
}

// RescueRequest says which rank is to save.
type RescueRequest struct {
	PID int
	// StuckAfter and PauseTimeout are as in heartbeat.TopicPrepareRescue.
	StuckAfter, PauseTimeout time.Duration
	// Timeout bounds the whole rescue.
	Timeout time.Duration
	// KeepsTraining lets the rank go on training after it has saved. Otherwise it stays at the step that it has saved.
	KeepsTraining bool
}

// RescueReply is the result of Service.Rescue.
type RescueReply struct {
	// The leader fills in the Rank, StepsKept and Seconds of Rescue.
	Rescue record.Rescue
	// WasToldToWrite means that the rank was told to write, so no other rank may be asked.
	WasToldToWrite bool
	// Steps counts the rank's steps from its start to the checkpoint.
	Steps int64
}

// currentRanks returns the clients without the old ranks that torchrun has replaced. newestStart is when the last of
// the ranks that offer a rescue connected.
func currentRanks(clients []heartbeat.Client) (current []heartbeat.Client, newestStart time.Time) {
	for _, client := range clients {
		if client.RescueOffer != nil && client.ConnectedAt.After(newestStart) {
			newestStart = client.ConnectedAt
		}
	}
	hadEnded := func(client heartbeat.Client) bool { return client.Closed && client.EndedAt.Before(newestStart) }
	return slices.DeleteFunc(clients, hadEnded), newestStart
}

// BeginRescue returns the node's offers, and keeps its holds from ending until EndSaving.
func (a *Attempt) BeginRescue() RescueOffers {
	clients, ranksStart := currentRanks(a.beats.clients())
	if !a.holds.beginRescue(ranksStart) {
		return RescueOffers{AlreadyRescued: true}
	}
	var nodeFault string
	if fault := a.health.ExplainingFault(); fault.Found() {
		nodeFault = fault.String()
	}
	var result RescueOffers
	for _, client := range clients {
		result.StepsAtLastSave = max(result.StepsAtLastSave, client.StepsAtLastSave)
		if offer := client.RescueOffer; offer != nil {
			process, err := proc.Find(client.PID) // The socket's server hears of an exit a little later.
			isGone := client.Closed || err != nil || process.State == "Z"
			result.Offers = append(result.Offers, restart.RescueOffer{
				Rank:       a.processes.census.rankOrFallback(client),
				Node:       a.config.Name,
				PID:        client.PID,
				Exited:     isGone || client.ExitReport != "" && client.Hold.Number == 0,
				NodeFault:  nodeFault,
				Refusal:    offer.Refusal,
				Digests:    offer.Digests,
				World:      offer.World,
				DDP:        offer.DDP,
				SeesAborts: offer.SeesAborts,
			})
		}
	}
	return result
}

// refusalWarning is done once this run has warned that a rescue will be refused.
var refusalWarning sync.Once

// offersRescue reports whether any rank has made an offer. It warns once if rank 0 can never save, so that the
// user does not find that out only after a hang.
func (a *Attempt) offersRescue(clients []heartbeat.Client) bool {
	offers := false
	for _, client := range clients {
		offer := client.RescueOffer
		offers = offers || offer != nil
		if offer != nil && offer.Refusal != "" && client.Rank <= 0 {
			refusalWarning.Do(func() {
				a.config.Warn(fmt.Errorf("warning: this job cannot be rescued, because %s", offer.Refusal))
			})
		}
	}
	return offers
}

// Rescue has one rank save a checkpoint. If that fails, the files are as they were before.
func (a *Attempt) Rescue(ctx context.Context, request RescueRequest) RescueReply {
	a.rescuing.Lock()
	defer a.rescuing.Unlock()
	ctx, cancel := context.WithTimeout(ctx, request.Timeout)
	defer cancel()
	rank := rankRescue{attempt: a, pid: request.PID, number: 1 + rand.N(1<<30)}
	process, _ := proc.Find(request.PID)

	state := rank.prepare(ctx, request)
	if state.Stage != heartbeat.StageReady {
		guard.Go("ending a rescue", func() { a.release(request.PID) })
		return RescueReply{Rescue: record.Rescue{Outcome: record.RescueRefused, Reason: state.Reason}}
	}

	rank.send(ctx, heartbeat.TopicSaveRescue(rank.number))
	state, hasEnded := rank.await(ctx, heartbeat.StageSaved)
	if !hasEnded { // The files cannot be put back while the rank may still write to them.
		state.Reason = "it had not finished saving after " + request.Timeout.Round(time.Second).String()
		process.Signal(syscall.SIGKILL)
		exitCtx, cancel := context.WithTimeout(context.Background(), rescueAnswerTimeout)
		proc.AwaitExitOf(exitCtx, request.PID)
		cancel()
	}
	if request.KeepsTraining {
		guard.Go("ending a rescue", func() { a.release(request.PID) })
	}
	return a.concludeRescue(state)
}

// concludeRescue undoes a rescue that has not saved, and describes the outcome.
func (a *Attempt) concludeRescue(state heartbeat.RescueState) RescueReply {
	reply := RescueReply{WasToldToWrite: true, Steps: state.Steps}
	switch {
	case state.Stage == heartbeat.StageSaved && state.Path != "":
		reply.Rescue = record.Rescue{Outcome: record.RescueSaved, Step: state.Step, Path: state.Path}
		return reply
	case state.Stage == heartbeat.StageSaved:
		const reason = "its function has written no local file; the function must save in whichever rank it is called"
		reply.Rescue = record.Rescue{Outcome: record.RescueFailed, Reason: reason}
		return reply
	case state.Stage == heartbeat.StageRefused:
		reply.Rescue = record.Rescue{Outcome: record.RescueRefused, Reason: state.Reason}
	default:
		reply.Rescue = record.Rescue{Outcome: record.RescueFailed, Reason: state.Reason}
	}
	err := guard.WithTimeout(fileServerTimeout, context.DeadlineExceeded, func() error {
		return undoRescue(a.journalPath())
	})
	if err != nil {
		reply.Rescue.Reason += fmt.Sprintf("; cannot undo what it has written: %v", err)
	}
	return reply
}

// rankRescue is one rescue with one rank.
type rankRescue struct {
	attempt *Attempt
	pid     int
	// number tells the rank's reports on this rescue from its reports on an earlier one.
	number int
}

// prepare returns a state whose stage is StageReady, or whose Reason says why not.
func (r rankRescue) prepare(ctx context.Context, request RescueRequest) heartbeat.RescueState {
	if !r.send(ctx, heartbeat.TopicPrepareRescue(r.number, request.StuckAfter, request.PauseTimeout)) {
		return heartbeat.RescueState{Reason: "it does not answer; it may be stopped, or hold on to Python's GIL"}
	}
	stopCtx, cancel := context.WithTimeout(ctx, request.PauseTimeout+firstCopyTimeout)
	defer cancel()
	if _, hasEnded := r.await(stopCtx, heartbeat.StageChecking, heartbeat.StageReady); !hasEnded {
		return heartbeat.RescueState{Reason: "its state could not be read in time"}
	}
	state, hasEnded := r.await(ctx, heartbeat.StageReady)
	if !hasEnded {
		state.Reason = "it had not finished checking its state after " + request.Timeout.Round(time.Second).String()
	}
	return state
}

// send reports whether the rank has received a request.
func (r rankRescue) send(ctx context.Context, topic string) bool {
	ctx, cancel := context.WithTimeout(ctx, rescueAnswerTimeout)
	defer cancel()
	return len(r.attempt.beats.Ask(ctx, topic, isProcess(r.pid))) > 0
}

// await waits until the rank has reached one of the stages, has given up, or has died. hasEnded is false if ctx ends
// first.
func (r rankRescue) await(
	ctx context.Context, stages ...heartbeat.RescueStage,
) (state heartbeat.RescueState, hasEnded bool) {
	stages = append(stages, heartbeat.StageRefused, heartbeat.StageFailed)
	for {
		isOver := ctx.Err() != nil // The rank is read once more, since ctx also ends with the job's last process.
		client, found := r.attempt.beats.server.Refresh(r.pid)
		if client.Rescue.Request == r.number && slices.Contains(stages, client.Rescue.Stage) {
			return client.Rescue, true
		}
		if !found || client.Closed {
			return heartbeat.RescueState{Stage: heartbeat.StageFailed, Reason: "it was ended before it had saved"}, true
		}
		if isOver {
			return heartbeat.RescueState{}, false
		}
		time.Sleep(rescuePollPeriod)
	}
}
