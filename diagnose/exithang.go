package diagnose

// This file explains ranks that hang while they exit.

// onlyExitHangs is the reason for not restarting a job that hangs while it exits.
const onlyExitHangs = "the work is done, and only the exit hangs"

// explainExitHang is for ranks that have all finished their work. It blames the ranks that keep the job from ending, if
// other ranks have exited or only wait to close their communicators.
func (s *stall) explainExitHang() Diagnosis {
	blocking := filter(s.ranks, func(r *rank) bool { return !r.main.isClosingCommunicators() })
	if len(blocking) == 0 {
		blocking = s.ranks
	}
	numbers := rankNumbers(blocking)
	summary := RanksWithVerb(numbers, "has", "have") + " finished, but cannot get out of " +
		describeExitStage(blocking[0].main.doing()) + s.describeWhatHoldsUp(numbers, blocking[0])
	d := Diagnosis{
		Cause:               ExitHang,
		Summary:             summary,
		NoRetryReason:       onlyExitHangs,
		WaitsForUnseenRanks: !s.seesAllRanks(),
		Notes:               s.stuckRankNotes(blocking[0], ExitHang),
	}
	if len(blocking) < len(s.ranks)+len(s.deadRanks()) {
		d.Culprits = numbers
	}
	return d
}

// describeExitStage puts plain words in place of the functions in which Python shuts down.
func describeExitStage(function string) string {
	switch function {
	case "_shutdown":
		return "Python's wait for its threads"
	case "_exit_function":
		return "Python's wait for its children"
	case "Py_FinalizeEx", "Py_Finalize", "_Py_Finalize", "Py_Exit":
		return "Python's shutdown"
	}
	return function
}
