package restart

import (
	"strings"
	"testing"
)

func TestChainOfAllocations(t *testing.T) {
	trained := func(resume ResumeEvidence, lastStep int64) Allocation {
		attempt := Failure{Stepped: true, BestStep: lastStep, LastStep: lastStep, ResumeEvidence: resume}
		return Allocation{LastAttempt: attempt}
	}
	for _, c := range []struct {
		name string
		// allocation returns the job's Nth allocation, from 0.
		allocation   func(n int64) Allocation
		wantRequeues int64
		wantRefusal  string
	}{
		{"it saves and resumes", func(n int64) Allocation {
			allocation := trained(ResumeEvidence{Origin: new(100 * n)}, 100*n+100)
			allocation.SavedOnRequest = true
			return allocation
		}, 30, ""},
		{"it counts within each allocation, and loads ever newer files", func(n int64) Allocation {
			return trained(ResumeEvidence{NewestLoad: 1 + n, Saved: true, SavedNew: true, HookSawSave: true}, 100)
		}, 30, ""},
		{"it never saves, and gets a little further each time", func(n int64) Allocation {
			return trained(ResumeEvidence{Origin: new(int64(0))}, 100+n)
		}, 1, "has again written no checkpoint"},
		{"it saves, and starts from step 0", func(n int64) Allocation {
			resume := ResumeEvidence{Origin: new(int64(0)), OriginInferred: true, Saved: true, HookSawSave: true}
			return trained(resume, 100+n)
		}, 1, "has not resumed"},
		{"it saves, and loads the same pretrained weights", func(int64) Allocation {
			return trained(ResumeEvidence{NewestLoad: 5, Saved: true, SavedNew: true, HookSawSave: true}, 100)
		}, 1, "has not resumed"},
		{"it saves in a format that nothing sees", func(int64) Allocation {
			allocation := trained(ResumeEvidence{Origin: new(int64(0)), OriginInferred: true}, 100)
			allocation.Signalled = true
			return allocation
		}, 11, "could not be checked in 10 allocations"},
		{"it rewrites one file, and nothing sees it resume", func(int64) Allocation {
			return trained(ResumeEvidence{Saved: true, SavedLate: true}, 100)
		}, 11, "could not be checked"},
		{"its disk is full", func(n int64) Allocation {
			allocation := trained(ResumeEvidence{Origin: new(100 * n)}, 100*n+100)
			allocation.LastAttempt.Assessment.NoRetryReason = "the disk is full"
			return allocation
		}, 0, "the disk is full"},
		{"it makes no step", func(int64) Allocation { return Allocation{} }, 0, "no new progress"},
	} {
		var ledger Ledger
		var requeues int64
		var refusal string
		for ; requeues < 30; requeues++ {
			refusal = ledger.DecideRequeue(c.allocation(requeues)).NoRequeueReason
			if refusal != "" {
				break
			}
		}
		if requeues != c.wantRequeues || !strings.Contains(refusal, c.wantRefusal) {
			t.Errorf("%s: %d requeues, and then %q", c.name, requeues, refusal)
		}
	}
}
