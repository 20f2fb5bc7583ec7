package cluster

// This file has one rank of the whole job save a checkpoint.

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/record"
	"stepwatch/restart"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

const (
	// maxRanksAsked bounds the ranks that are asked in turn. The ranks that wait for one culprit are all alike.
	maxRanksAsked = 3
	// A rank of a stalled job is stuck if it has not moved for stuckFor. One that is still running, as after
	// the crash of another rank, has stuckTimeout to get stuck.
	stuckFor     = 300 * time.Millisecond
	stuckTimeout = 30 * time.Second
	// A rank of a running job is stopped before its next update. It is taken for stuck only after runningStuckFor.
	runningStuckFor = 10 * time.Second
)

// RescueOptions says when and how a rescue is made.
type RescueOptions struct {
	Context restart.RescueContext
	// Timeout bounds the whole rescue.
	Timeout time.Duration
	// JobGoesOn means that the job is not ended after the rescue.
	JobGoesOn bool
}

// Rescue asks one healthy rank for a checkpoint. It returns nil if the job's ranks have had their rescue, or are gone.
// EndSaving must follow.
func (a *Attempt) Rescue(ctx context.Context, options RescueOptions) *record.Rescue {
	began := time.Now()
	members := a.leader.selectMembers((*membership.Roster).Members)
	answers := make([]node.RescueOffers, len(members))
	forEach(members, func(i int, m *member) {
		answers[i], _ = callMember(ctx, a.leader, m, orderTimeout, node.Service.BeginRescue, a.newCall())
	})
	var offers []restart.RescueOffer
	var stepsAtLastSave int64
	for _, answer := range answers {
		offers = append(offers, answer.Offers...)
		stepsAtLastSave = max(stepsAtLastSave, answer.StepsAtLastSave)
	}
	isOver := func(answer node.RescueOffers) bool { return answer.AlreadyRescued }
	if ctx.Err() != nil || len(offers) == 0 && slices.ContainsFunc(answers, isOver) {
		return nil
	}

	candidates, refusal := restart.PlanRescue(options.Context, offers)
	rescue := record.Rescue{Outcome: record.RescueRefused, Reason: refusal}
	var reasons []string
	for _, candidate := range candidates[:min(len(candidates), maxRanksAsked)] {
		owner := slices.IndexFunc(answers, func(answer node.RescueOffers) bool {
			return slices.ContainsFunc(answer.Offers, candidate.IsSameProcess)
		})
		reply := a.askRank(ctx, members[owner], candidate, options, options.Timeout-time.Since(began))
		reason := fmt.Sprintf("rank %d: %s", candidate.Rank, reply.Rescue.Reason)
		if !reply.WasToldToWrite {
			reasons = append(reasons, reason)
			rescue.Reason = strings.Join(reasons, "; ")
			continue
		}
		rescue = reply.Rescue
		rescue.Rank = &candidate.Rank
		if rescue.Saved() {
			rescue.StepsKept = max(reply.Steps-stepsAtLastSave, 0)
		} else {
			rescue.Reason = reason
		}
		break
	}
	rescue.Seconds = time.Since(began).Seconds()
	return &rescue
}

func (a *Attempt) askRank(
	ctx context.Context, m *member, rank restart.RescueOffer, options RescueOptions, timeLeft time.Duration,
) node.RescueReply {
	request := node.RescueRequest{
		PID:           rank.PID,
		StuckAfter:    stuckFor,
		PauseTimeout:  stuckTimeout,
		Timeout:       timeLeft,
		KeepsTraining: options.JobGoesOn,
	}
	if options.Context.MayBeRunning {
		request.StuckAfter = runningStuckFor
		request.PauseTimeout = timeLeft / 2 // The job may be in a long evaluation, and the save needs time too.
	}
	call := node.RescueCall{Call: a.newCall(), Request: request}
	reply, err := callMember(ctx, a.leader, m, timeLeft+orderTimeout, node.Service.Rescue, call)
	if err != nil { // The rank may be saving all the same.
		failure := record.Rescue{Outcome: record.RescueFailed, Reason: err.Error()}
		return node.RescueReply{WasToldToWrite: true, Rescue: failure}
	}
	return reply
}

// EndSaving lets the processes go on that have waited for a rescue, or for the answer to SignalToSave.
func (a *Attempt) EndSaving(jobGoesOn bool) {
	a.leader.locked(func() {
		a.isSaving = false
		a.leader.changed.Broadcast()
	})
	call := node.EndSavingCall{Call: a.newCall(), JobGoesOn: jobGoesOn}
	end := func(ctx context.Context, service node.Service) error { return service.EndSaving(ctx, call) }
	a.leader.sendAndWait(a.leader.selectMembers((*membership.Roster).Members), orderTimeout, end)
}
