package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stepwatch/launcher"
)

// This file works out from the ranks' own reports of a timeout which rank they have waited for. It serves when no
// stacks were sampled, as in a saved log.

// TimeoutReports says which ranks have given up their wait for other ranks.
type TimeoutReports struct {
	// Ranks have reported a timeout, and Others are the known ranks that have not. A report may name no rank.
	Ranks  []int
	Others []int
	// Error is the first report.
	Error string

	watchdogs watchdogLines
	// othersAreInferred means that some of Others are known only as gaps between the ranks that a log names.
	othersAreInferred bool
}

// timeoutReports returns nil unless a rank has reported a timeout, and no rank had crashed by itself before.
func (r *Rules) timeoutReports(sample Sample) *TimeoutReports {
	var messages []ErrorLine
	for _, exit := range sample.RankExits {
		messages = append(messages, ErrorLine{Rank: exit.Rank, Text: exit.Error})
	}
	for _, p := range filter(sample.Processes, isRank) {
		messages = append(messages, ErrorLine{Rank: p.Rank, Text: sample.PythonStates[p.PID].Error})
	}
	messages = append(messages, sample.Errors...)
	reports := filter(messages, r.isTimeout)
	if len(reports) == 0 || r.isOnlyDumpAfterRankDied(messages, reports) {
		return nil
	}

	result := &TimeoutReports{Error: reports[0].Text, watchdogs: r.readWatchdogLines(messages)}
	waited := result.watchdogs.waitingRanks()
	for _, report := range reports {
		// A rank that has nothing to wait for reports the timeouts of the others too.
		if len(result.watchdogs.idle[report.Rank]) == 0 {
			waited = append(waited, report.Rank)
		}
	}
	if r.crashedBeforeTimeout(sample, setOf(waited)) {
		return nil
	}
	known := slices.Clone(sample.LoggedRanks)
	for _, message := range messages {
		known = append(known, message.Rank)
	}
	for _, exit := range slices.Concat(sample.RankExits, exitsReportedByLauncher(sample.Errors)) {
		known = append(known, exit.Rank)
		if exit.Status == statusAborted { // That is how a watchdog ends its rank. Its lines may have been lost.
			waited = append(waited, exit.Rank)
		}
	}
	result.Ranks = sortedSet(filter(waited, isRankNumber))
	known = filter(known, isRankNumber)
	if len(sample.RankExits) == 0 && len(sample.Processes) == 0 {
		named := len(sortedSet(known))
		known = withGapsFilled(known)
		result.othersAreInferred = len(known) > named
	}
	hasWaited := setOf(result.Ranks)
	result.Others = sortedSet(filter(known, func(rank int) bool { return !hasWaited[rank] }))
	return result
}

func (r *Rules) isTimeout(line ErrorLine) bool {
	return line.Text != "" && r.errorRuleFor(line.Text).timeout
}

// isOnlyDumpAfterRankDied recognises the line with which PyTorch announces the dump of its flight recorder. That line
// speaks of a timeout after any failure of NCCL, even after the death of a peer.
func (r *Rules) isOnlyDumpAfterRankDied(messages, reports []ErrorLine) bool {
	isRealTimeout := func(line ErrorLine) bool { return !strings.Contains(line.Text, "Received a dump signal") }
	isLostPeer := func(line ErrorLine) bool { return strings.Contains(line.Text, "remote process exited") }
	earlier := messages[:slices.Index(messages, reports[0])]
	return !slices.ContainsFunc(reports, isRealTimeout) && slices.ContainsFunc(earlier, isLostPeer)
}

// crashedBeforeTimeout reports whether the ranks have timed out only because another rank had failed.
func (r *Rules) crashedBeforeTimeout(sample Sample, hasWaited map[int]bool) bool {
	first, failed := r.firstFailure(firstN(sample.RankExits, 1), sample.Errors)
	// A watchdog ends its rank with SIGABRT, and a launcher ends the other ranks with SIGTERM or SIGKILL.
	diedOfFault := first.diedWithoutWarning() && first.Status != statusKilled
	line, printed := r.firstPrimaryError(sample.Errors)
	hasOwnError := first.Error != "" && (!printed || first.Error != line.Text)
	if failed && (hasOwnError || diedOfFault) && !hasWaited[first.Rank] {
		return true
	}
	if !printed || !line.isFatal() {
		return false
	}
	comesFirst := slices.Index(sample.Errors, line) < slices.IndexFunc(sample.Errors, r.isTimeout)
	if line.Rank == launcher.NoRank {
		return comesFirst
	}
	// The logs of several ranks may have been joined in any order.
	return !hasWaited[line.Rank] || comesFirst
}

// withGapsFilled adds the ranks that must exist between those that a log names, since a rank that hangs prints nothing.
// Below the lowest it fills only down to a multiple of 4, because lower ranks are likely to be in another node's log.
func withGapsFilled(ranks []int) []int {
	const fewestRanksOnANode = 4
	if len(ranks) == 0 || slices.Max(ranks) > maxWorldSize {
		return ranks
	}
	var all []int
	lowest := slices.Min(ranks)
	highest := slices.Max(ranks)
	for rank := lowest - lowest%fewestRanksOnANode; rank <= highest; rank++ {
		all = append(all, rank)
	}
	return all
}

func (t *TimeoutReports) describeVictims() string {
	if len(t.Ranks) == 0 {
		return "a rank"
	}
	return FormatRanks(t.Ranks)
}

// othersAreFew reports whether the ranks without a timeout are few enough to be blamed. The launcher ends all ranks
// once the first has timed out, so a rank may have been waiting without getting to report that. Several gaps may only
// mean that the log has been cut.
func (t *TimeoutReports) othersAreFew() bool {
	if t.othersAreInferred && len(t.Others) > 1 {
		return 3*len(t.Others) <= len(t.Ranks)
	}
	return len(t.Others) > 0 && len(t.Others) <= len(t.Ranks)
}

// explain tries the rules in order, from the surest evidence to the weakest.
func (t *TimeoutReports) explain() Diagnosis {
	timedOut := t.describeVictims() + " timed out in " + cmp.Or(t.watchdogs.describeWaits(), "a collective")
	if late := t.watchdogs.namedLate; len(late) > 0 {
		summary := fmt.Sprintf("%s never arrived, and %s", FormatRanks(late), timedOut)
		return Diagnosis{Cause: RankStuck, Culprits: late, Summary: summary}
	}
	lines := t.watchdogs
	for _, rule := range []func() Diagnosis{lines.explainMismatch, lines.explainMissing, lines.explainBehind} {
		if d := rule(); d.Cause != "" {
			return d
		}
	}
	if t.othersAreFew() {
		return Diagnosis{
			Cause:    RankStuck,
			Culprits: t.Others,
			Summary:  fmt.Sprintf("%s; %s did not, and may have been late", timedOut, FormatRanks(t.Others)),
			Notes:    []string{"if the delay came from normal work, " + raiseTheTimeout},
		}
	}
	if d := lines.explainAhead(); d.Cause != "" {
		return d
	}
	d := Diagnosis{Cause: CollectiveHang, Culprits: []int{}, Summary: timedOut + "; no single culprit"}
	if len(t.Others) > 0 && len(t.Ranks) > 0 {
		d.Notes = []string{"no timeout was reported by " + FormatRanks(t.Others) + ", which may have been late"}
	}
	return d
}
