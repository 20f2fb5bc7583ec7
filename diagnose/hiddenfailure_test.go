package diagnose

import "testing"

func TestSuddenDeathBehindExitCodeZeroCountsOnlyWithTheKernelsWord(t *testing.T) {
	exit := ExitEvidence{Sample: Sample{RankExits: []RankExit{{Rank: 0, PID: 100, Sudden: true}}}}
	if NewRules().JudgeExit(exit).FailureHidden {
		t.Error("a rank that may have called os._exit(0) is taken for a failure")
	}
	exit.Sample.OOMKill = "the kernel has killed pid 100 for lack of memory"
	if got := NewRules().JudgeExit(exit); !got.FailureHidden || got.Diagnosis.Cause != OOM {
		t.Errorf("a kill for lack of memory gives %+v", got)
	}
}
