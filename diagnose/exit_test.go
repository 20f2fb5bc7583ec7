package diagnose

import (
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"stepwatch/probes"
)

// exitAfterGroupKill is the exit of a wrapper script that has died of its own "kill 0". Its last command had pid 10.
func exitAfterGroupKill(endedBefore []ProcessExit, ranks ...RankExit) ExitEvidence {
	return ExitEvidence{
		Code:      143,
		Sample:    Sample{RankExits: ranks},
		GroupKill: &GroupKill{LastCommand: 10, EndedBefore: endedBefore},
	}
}

func TestExitStatusAndWhoEndedTheJob(t *testing.T) {
	const rankPID = 11
	commandWith := func(code int) ProcessExit { return ProcessExit{PID: 10, CodeKnown: true, Code: code} }
	rankWith := func(code int) ProcessExit { return ProcessExit{PID: rankPID, CodeKnown: true, Code: code} }
	rankWithoutCode := ProcessExit{PID: rankPID}
	raised := RankExit{PID: rankPID, Error: "ValueError: bad"}
	sudden := RankExit{PID: rankPID, Sudden: true}
	afterKill := exitAfterGroupKill

	for _, test := range []struct {
		name        string
		exit        ExitEvidence
		status      string
		fromOutside bool
	}{
		{"an error", ExitEvidence{Code: 3}, "exit code 3", false},
		{"a segfault", ExitEvidence{Code: 139}, "SIGSEGV", false},
		{"KILL, which may come from the kernel", ExitEvidence{Code: 137}, "SIGKILL", false},
		{"HUP", ExitEvidence{Code: 129}, "SIGHUP", true},
		{"INT", ExitEvidence{Code: 130}, "SIGINT", true},
		{"QUIT", ExitEvidence{Code: 131}, "SIGQUIT", true},
		{"PIPE", ExitEvidence{Code: 141}, "SIGPIPE", true},
		{"TERM", ExitEvidence{Code: 143}, "SIGTERM", true},
		{"a code above the signals", ExitEvidence{Code: 255}, "exit code 255", false},
		{"the reader of the output has gone", ExitEvidence{Code: 1, OutputClosed: true}, "exit code 1", true},
		{"only the code is known", ExitWithoutProcesses(143, probes.Fault{}), "exit code 143", false},

		{"kill 0 with nothing known", afterKill(nil), "SIGTERM", true},
		{"kill 0 after a success", afterKill([]ProcessExit{commandWith(0)}), "SIGTERM", true},
		{"kill 0 after a failure", afterKill([]ProcessExit{commandWith(3)}), "exit code 3", false},
		{"kill 0 after Ctrl-C", afterKill([]ProcessExit{commandWith(130)}), "SIGTERM", true},
		{"a crash before a tee", afterKill([]ProcessExit{commandWith(0), rankWith(139)}, sudden), "SIGSEGV", false},
		{"an exception on an old kernel", afterKill([]ProcessExit{rankWithoutCode}, raised), "a failure", false},
		{"a sudden death on an old kernel", afterKill([]ProcessExit{rankWithoutCode}, sudden), "a failure", false},
		{"os._exit(0)", afterKill([]ProcessExit{commandWith(0), rankWithoutCode}, sudden), "SIGTERM", true},
		{"a known code outweighs an exception", afterKill([]ProcessExit{rankWith(0)}, raised), "SIGTERM", true},
		{"a rank that the kill itself has ended", afterKill(nil, sudden), "SIGTERM", true},
	} {
		t.Run(test.name, func(t *testing.T) {
			if got := test.exit.status(); got != test.status {
				t.Errorf("the status is %q, want %q", got, test.status)
			}
			if got := NewRules().JudgeExit(test.exit).EndedFromOutside; got != test.fromOutside {
				t.Errorf("EndedFromOutside is %v", got)
			}
			if got := test.exit.judgeByCode().EndedFromOutside; got != test.fromOutside {
				t.Errorf("without the rules, EndedFromOutside is %v", got)
			}
		})
	}
}

func TestASignalledLauncherWasEndedFromOutside(t *testing.T) {
	lines := []ErrorLine{{Rank: -1, Text: "SignalException: Process 7 got signal: 15"}}
	if !NewRules().JudgeExit(ExitEvidence{Code: 1, Sample: Sample{Errors: lines}}).EndedFromOutside {
		t.Error("the exit counts as a crash")
	}
}

func TestWithCommandAsRank(t *testing.T) {
	exitedAt := time.Unix(100, 0)
	rank3 := &CommandRank{Rank: 3, WorldSize: 4, PID: 10, ExitedAt: exitedAt}
	twoRanks := Sample{RankExits: []RankExit{{Rank: 0}, {Rank: 1}}}
	for _, test := range []struct {
		name       string
		command    *CommandRank
		seen, want Sample
	}{
		{name: "no launcher above"},
		{name: "a job of one task", command: &CommandRank{WorldSize: 1}},
		{
			name:    "a rank that never connected",
			command: rank3,
			want: Sample{
				WorldSize: 4,
				RankExits: []RankExit{{Rank: 3, PID: 10, Time: exitedAt, Status: "SIGSEGV"}},
			},
		},
		{
			name:    "a rank below a wrapper",
			command: rank3,
			seen:    Sample{RankExits: []RankExit{{Rank: 3, PID: 11}}},
			want:    Sample{WorldSize: 4, RankExits: []RankExit{{Rank: 3, PID: 11, Status: "SIGSEGV"}}},
		},
		{name: "a launcher of two ranks", command: rank3, seen: twoRanks, want: twoRanks},
		{name: "a larger inner job", command: rank3, seen: Sample{WorldSize: 8}, want: Sample{WorldSize: 8}},
	} {
		t.Run(test.name, func(t *testing.T) {
			exit := ExitEvidence{Code: 139, Sample: test.seen, CommandRank: test.command}
			for _, round := range []string{"first", "second"} {
				exit.Sample = exit.WithCommandAsRank()
				if !reflect.DeepEqual(exit.Sample, test.want) {
					t.Errorf("the %s call gives %+v", round, exit.Sample)
				}
			}
		})
	}
}

func TestExitEvidenceSurvivesStorage(t *testing.T) {
	exit := exitAfterGroupKill([]ProcessExit{{PID: 10, CodeKnown: true, Code: 3}}, RankExit{PID: 11})
	exit.OutputClosed = true
	exit.CommandRank = &CommandRank{Rank: 1, WorldSize: 2, PID: 9, ExitedAt: time.Unix(100, 0).UTC()}
	stored, err := json.Marshal(exit)
	if err != nil {
		t.Fatal(err)
	}
	var loaded ExitEvidence
	err = json.Unmarshal(stored, &loaded)
	if err != nil || !reflect.DeepEqual(loaded, exit) {
		t.Errorf("%s was loaded as %+v, with the error %v", stored, loaded, err)
	}
}
