package report

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/restart/cordon"
)

func TestFormatting(t *testing.T) {
	wantText(t, OneLine("a\tb\n\x1b[2Jé"), `a b\n\x1b[2Jé`)
	wantText(t, Plain("https://me:hunter2@host\n"), `https://me:[redacted]@host\n`)
	wantText(t, Quote("--lr=3e-4", "", "it's", "$HOME"), `--lr=3e-4 '' 'it'\''s' '$HOME'`)
	wantText(t, Duration(1240*time.Millisecond)+" "+Duration(61600*time.Millisecond), "1.2s 1m2s")
	wantText(t, formatRate(0)+" "+formatRate(0.1)+" "+formatRate(2), "- 10.0 s/step 2.0/s")
}

func TestHeadlines(t *testing.T) {
	headline := func(trigger diagnose.Trigger, exitCode *int) string {
		return Headline(record.Incident{
			Trigger: string(trigger), Attempt: 2, QuietSeconds: 60,
			Host: "a", SilentRanks: []int{3}, ExitCode: exitCode,
		})
	}
	const when = " before the first step (attempt 2)"
	wantText(t, headline(diagnose.TriggerBusy, nil), "busy, but no progress for 1m0s"+when)
	wantText(t, headline(diagnose.TriggerCrashed, new(0)), "the job ended early"+when)
	wantText(t, headline(diagnose.TriggerCrashed, new(3)), "the job crashed with exit code 3"+when)
	wantText(t, headline(diagnose.TriggerUnfit, nil), "node a is unhealthy")
	wantText(t, headline(diagnose.TriggerSilentRank, nil),
		"rank 3 has made no progress for 1m0s while others advance (attempt 2)")
	wantText(t, Headline(record.Incident{}), "snapshot")
}

func TestIncidentOfALargeJobIsShort(t *testing.T) {
	incident := hangOfRankOne(1024)
	incident.Phases = map[int]string{1: "eval"}
	wantText(t, Incident(incident, "/runs/a b"), ""+
		"  cause    rank-stuck: rank 1 never joined all_reduce #73001\n"+
		"  rank 1   gpu000, pid 4411: "+diagnose.FormatLocation("load_shard (train.py:40)", "")+", in phase eval\n"+
		"  ranks 0,2-1023 wait in all_reduce, from train (train.py:30)\n"+
		"  GPUs     1 unknown, 1023 healthy\n"+
		"           "+incident.GPUs[1].String()+": the GPU is too hot\n"+
		"  action   restart 1 of 3\n"+
		"  report   stepwatch report '/runs/a b'\n")

	incident.Groups = slices.Repeat(incident.Groups, 50)
	incident.Checks = slices.Repeat([]probes.Finding{{Verdict: probes.Unhealthy, Message: "link down"}}, 100)
	wantParts(t, Incident(incident, ""), "and 92 more groups of ranks", "link down", "and 93 more findings")
}

func TestUnknownChecksAreShownOnlyIfRelevant(t *testing.T) {
	incident := record.Incident{Checks: []probes.Finding{
		{Check: "links", Verdict: probes.Unknown, Message: "unreadable"},
		{Check: host.UserCheck, Verdict: probes.Unknown, Message: "timed out"},
		{Check: "links", Verdict: probes.Unhealthy, Message: "the summary"},
	}}
	incident.Summary = "the summary"
	text := Incident(incident, "")
	if strings.Contains(text, "unreadable") || strings.Count(text, "the summary") != 1 {
		t.Errorf("too much is shown:\n%s", text)
	}
	wantParts(t, text, "timed out")
	incident.Cause = diagnose.CollectiveHang
	wantParts(t, Incident(incident, ""), "unreadable", "timed out")
}

func TestRunIsToldInOrder(t *testing.T) {
	run := runWithOneHang(2)
	run.Notices = []record.Event{{Attempt: 2, Message: "late notice"}, {Message: "early notice"}}
	run.Incidents = append(run.Incidents, record.Incident{Attempt: 3, Output: []string{"last words"}})
	text := Run(run)
	wantParts(t, text,
		"state    finished after 1h40m0s, with exit code 0", "lost     10m0s (10%)", "early notice",
		"attempt 1: started at 22:00:00, first step after 2m0s",
		"22:55:00 no progress for 5m0s after step 5009 (attempt 1)", "stacks, innermost call first:",
		"attempt 2:", "late notice", "last output:\n  last words")
	if strings.Contains(text, "\x1b") {
		t.Error("the job's control characters are not escaped")
	}
}

func TestLostTime(t *testing.T) {
	formatLostTime := func(run *record.Run) string {
		account := NewAccount(run)
		return account.formatShare(account.LostSeconds)
	}
	run := runWithOneHang(2)
	run.Incidents[0].QuietSeconds = 60 // An evaluation went on for four minutes after the last step.
	wantText(t, formatLostTime(run), "6m0s (6%)")
	run.Incidents[0].Action = record.ActionNone // The stall is only observed, and the job gets over it.
	run.Attempts[0].LastStepAt = run.Incidents[0].Time.Add(1)
	wantText(t, formatLostTime(run), "5m0s (5%)")
	run.Attempts[1] = record.Attempt{Number: 2, Started: atMinute(56)} // This attempt sends no heartbeats.
	wantText(t, formatLostTime(run), "1m0s (1%)")
}

func TestLongStacksAreShortened(t *testing.T) {
	render := func(frames []stacks.Frame) string { return Groups([]diagnose.Group{{Ranks: []int{0}, Frames: frames}}) }
	natives := stackBelowTrain(slices.Repeat([]string{"at::op"}, 20)...)
	if text := render(natives); strings.Count(text, "at::op") != maxNativeInARow {
		t.Errorf("native frames above Python are not shortened:\n%s", text)
	}
	if text := render(natives[:20]); strings.Count(text, "at::op") != 20 {
		t.Errorf("a native program's frames are shortened:\n%s", text)
	}
	wantParts(t, render(stackBelowTrain(slices.Repeat([]string{"recurse"}, 97)...)), "... 60 more frames", "<module>")
	wantText(t, render(nil), "  rank 0\n    no stack\n")
}

func TestFullStacks(t *testing.T) {
	thread := stacks.Thread{ID: 7, Name: "python", State: "S", Frames: stackBelowTrain()[:1]}
	incident := record.Incident{
		Processes: []stacks.Process{{Host: "a", PID: 7, Name: "python", State: "S", Threads: []stacks.Thread{thread}}},
		Collected: []record.Collected{{Output: "one\r\ntwo"}},
	}
	wantText(t, Stacks(incident), ""+
		"==== rank 0: a: pid 7, python, state S ====\n"+
		"thread 7 \"python\", state S\n"+
		"    train (/home/u/train.py:30)\n\n"+
		"==== --collect for rank 0 ====\none\ntwo\n")
}

func TestCallTreeForksWhereStacksDiffer(t *testing.T) {
	var describe func([]branch) string
	describe = func(branches []branch) (text string) {
		for _, b := range branches {
			text += fmt.Sprintf("(%s: %d frames, culprits any %v all %v%s)",
				b.Ranks, len(b.Frames), b.HasCulprit, b.OnlyCulprits, describe(b.Children))
		}
		return text
	}
	wantText(t, describe(callTree(hangOfRankOne(3))), "(ranks 0-2: 3 frames, culprits any true all false"+
		"(rank 1: 2 frames, culprits any true all true)"+
		"(ranks 0,2: 2 frames, culprits any false all false))")
}

func statusWithALaggingRank() record.Status {
	return record.Status{
		Time: time.Now(), State: record.Running, Attempt: 1, Step: new(int64(9)), Rate: 2, QuietSeconds: 1,
		Incidents: map[string]int{"oom": 2, "crash": 1},
		Ranks: []record.RankStatus{
			{Rank: 2, Node: "b", QuietSeconds: 30},
			{Rank: 0, Node: "a", Step: new(int64(9)), Rate: 2, QuietSeconds: 1},
			{Rank: 1, Node: "a"},
		},
	}
}

func TestStatus(t *testing.T) {
	run := &record.Run{Command: []string{"train"}, Host: "a"}
	wantText(t, Status(run, statusWithALaggingRank(), 2, true), ""+
		"train on a\n"+
		"running, attempt 1, step 9 at 2.0/s, quiet for 1s\n\n"+
		ansiBold+"RANK  NODE  STEP  RATE   PHASE  QUIET  GPU"+ansiReset+"\n"+
		ansiRed+"2     b     -     -      -      30s    -"+ansiReset+"\n"+
		"0     a     9     2.0/s  -      1s     -\n"+
		"and 1 more, none of which lags further\n")

	run.ExitCode = new(3)
	wantText(t, Status(run, record.Status{State: record.Ended, Time: atMinute(0), Attempt: 2}, 2, false),
		"train on a\nended at 2026-01-01 22:00:00 with exit code 3, in attempt 2 at step -\n")
}

func TestMetrics(t *testing.T) {
	wantParts(t, Metrics(statusWithALaggingRank(), "7"),
		"# TYPE stepwatch_up gauge\n"+`stepwatch_up{job_id="7"} 1`,
		`stepwatch_step{job_id="7"} 9`,
		`stepwatch_incidents_total{job_id="7",cause="crash"} 1`,
		`stepwatch_incidents_total{job_id="7",cause="oom"} 2`,
		`stepwatch_rank_quiet_seconds{job_id="7",rank="2",node="b"} 30`,
		"# TYPE stepwatch_rank_step gauge\n"+`stepwatch_rank_step{job_id="7",rank="0",node="a"} 9`)
	wantParts(t, Metrics(record.Status{State: record.Ended}, "a\"b\n"), `stepwatch_up{job_id="a\"b\\n"} 0`)
}

func TestNodes(t *testing.T) {
	wantText(t, Nodes(nil), "no node is cordoned\n")
	wantText(t, Nodes([]cordon.Entry{{Node: "a", Time: atMinute(0), Reason: "Xid 79", Run: "/r"}}), ""+
		"a: since 2026-01-01 22:00:00, until it is cleared\n"+
		"  reason   Xid 79\n"+
		"  report   stepwatch report /r\n")
}
