package standby

import (
	"crypto/rand"
	"errors"
	"strings"
	"testing"
)

// hostWithReadyStandby returns a client of a Host that behaves as if attempt 1 had prepared a standby for "train".
func hostWithReadyStandby(t *testing.T) (*Host, func(attempt int) Client) {
	address := "stepwatch-test-" + rand.Text()
	h, err := Listen(address, func() ([]string, func(), error) { return nil, nil, errors.New("no folder in tests") })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(h.Close)
	makeReady(h)
	return h, func(attempt int) Client { return Client{Address: address, Attempt: attempt} }
}

func makeReady(h *Host) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.current = &standby{attempt: 1, submissions: []Submission{{Command: "train"}}, address: "ready", cancel: func() {}}
}

func wantAdmission(t *testing.T, client Client, command, wantReason string) {
	t.Helper()
	address, err := client.Admit(command)
	if wantReason == "" && address != "ready" || wantReason != "" && !strings.Contains(errorText(err), wantReason) {
		t.Errorf("attempt %d got %q and the error %v, want the reason %q", client.Attempt, address, err, wantReason)
	}
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func TestAWarmAttemptWithoutAStepIsFollowedByAColdOne(t *testing.T) {
	_, attempt := hostWithReadyStandby(t)
	wantAdmission(t, attempt(2), "train", "")
	attempt(2).Stepped()
	wantAdmission(t, attempt(3), "train", "")
	wantAdmission(t, attempt(3), "train", "") // This is a second task on the same node.
	attempt(3).StartedCold()
	wantAdmission(t, attempt(4), "train", "attempt 3 started warm")
	wantAdmission(t, attempt(4), "train", "attempt 3 started warm")
}

func TestACommandThatHasStartedColdIsNoFailedWarmStart(t *testing.T) {
	_, attempt := hostWithReadyStandby(t)
	wantAdmission(t, attempt(2), "evaluate", "another command")
	wantAdmission(t, attempt(3), "train", "")
	attempt(3).StartedCold()
	wantAdmission(t, attempt(4), "train", "")
}

func TestAStandbyIsReplacedOnlyIfItWasOfNoUse(t *testing.T) {
	_, attempt := hostWithReadyStandby(t)
	_ = attempt(2).Submit(Submission{Command: "train"})
	wantAdmission(t, attempt(3), "train", "")
	attempt(3).StartedCold()
	_ = attempt(3).Submit(Submission{Command: "train"})
	if stage := attempt(3).State().Stage; stage == Ready {
		t.Error("the standby that attempt 3 could not use is still there")
	}
}

func TestTheHostGivesUpAfterFailedWarmStartsInARow(t *testing.T) {
	h, attempt := hostWithReadyStandby(t)
	for round := 1; round <= maxFailedStarts; round++ {
		makeReady(h)
		wantAdmission(t, attempt(2*round), "train", "")
		wantAdmission(t, attempt(2*round+1), "train", "ended before its first step")
	}
	_ = attempt(7).Submit(Submission{Command: "train"})
	wantAdmission(t, attempt(8), "train", "3 warm attempts in a row")
}

func TestWithoutAHostEveryAttemptIsCold(t *testing.T) {
	wantAdmission(t, Client{Address: rand.Text(), Attempt: 2}, "train", ErrNoHost.Error())
}

func TestAJobThatCouldNotBeMeasuredIsTakenToBeLarge(t *testing.T) {
	if memory := newMemoryGuard([]Submission{{Processes: []Process{{}}}}); memory.estimate != maxEstimate {
		t.Errorf("the estimate is %d", memory.estimate)
	}
}

func TestTheStandbyMakesRoomForAJobThatGrows(t *testing.T) {
	const mebibyte = 1 << 20
	memory := newMemoryGuard([]Submission{{Processes: []Process{{RSS: 10 * mebibyte}, {RSS: 40 * mebibyte}}}})
	for room, wantStart := range map[int64]bool{79: false, 80: true} {
		memory.room = func() (int64, bool) { return room * mebibyte, true }
		if err := memory.checkBeforeStart(); (err == nil) != wantStart {
			t.Errorf("with %d MiB of room, the error is %v", room, err)
		}
	}
	memory.room = func() (int64, bool) { return 19 * mebibyte, true }
	if err := memory.watch(t.Context()); !strings.Contains(errorText(err), "only 19 MiB") {
		t.Errorf("the watch has ended with %v", err)
	}
}
