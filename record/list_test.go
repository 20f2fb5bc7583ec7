package record

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/probes/stacks"
)

// history writes runs into a state folder of its own. Each run starts an hour after the one before.
type history struct {
	t     *testing.T
	state string
	next  time.Time
}

func newHistory(t *testing.T) *history {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	t.Setenv("SLURM_JOB_ID", "")
	t.Chdir(t.TempDir())
	state, _ := StateDir()
	return &history{t: t, state: state, next: time.Now().Add(-100 * time.Hour)}
}

// storedRun describes a run to write. Its command is the one word of its label.
type storedRun struct {
	label string
	// job is written as the run's Slurm job, and rawID is $SLURM_JOB_ID if that differs.
	job, rawID string
	dir        string
	isAgent    bool
	// change may alter the first event. The other events follow it, and default to an exit with code 0.
	change func(*Event)
	events []Event
}

func (h *history) add(run storedRun) (dir string) {
	h.t.Helper()
	h.next = h.next.Add(time.Hour)
	first := Event{Kind: RunStarted, Time: h.next, Format: Format, Command: []string{run.label}, Host: "gpu1"}
	if run.rawID == "" {
		run.rawID = run.job
	}
	if run.job != "" {
		first.Slurm = &SlurmJob{ID: run.job, RawID: run.rawID}
	}
	if run.change != nil {
		run.change(&first)
	}
	if run.events == nil {
		run.events = []Event{{Kind: RunEnded, ExitCode: new(0)}}
	}
	h.t.Setenv("SLURM_JOB_ID", run.rawID)
	defer h.t.Setenv("SLURM_JOB_ID", "")
	w := Create(run.dir, !run.isAgent, func(err error) { h.t.Error(err) })
	w.Append(first)
	for _, event := range run.events {
		event.Time = h.next.Add(time.Minute)
		w.Append(event)
	}
	w.Close(time.Minute)
	return w.Dir()
}

// byThisProcess makes a run one whose stepwatch is alive.
func byThisProcess(first *Event) {
	self, _ := proc.Find(os.Getpid())
	first.PID = self.PID
	first.ProcessStart = self.Start
	first.MachineID = proc.MachineID()
}

func withoutJob(first *Event) { first.Slurm = nil }

func (h *history) write(path, text string) {
	h.t.Helper()
	if err := WriteAtomically(path, []byte(text)); err != nil {
		h.t.Fatal(err)
	}
}

// labelsOf gives the state in the place of the label of a run that has no command.
func labelsOf(runs []*Run) string {
	var labels []string
	for _, run := range runs {
		labels = append(labels, append(run.Command, run.State)[0])
	}
	return strings.Join(labels, " ")
}

func (h *history) wantList(want string, names ...string) {
	h.t.Helper()
	runs, err := List(Brief)
	if len(names) > 0 {
		runs, err = ListNamed(names, Brief)
	}
	if got := labelsOf(runs); got != want || err != nil {
		h.t.Errorf("the list of %q is %q (%v), want %q", names, got, err, want)
	}
}

// wantRead checks the label of the run that a name means, or a part of the error.
func (h *history) wantRead(name, want string) {
	h.t.Helper()
	run, err := Read(name)
	switch {
	case err != nil && !strings.Contains(err.Error(), want):
		h.t.Errorf("%q gives the error %q, want %q", name, err, want)
	case err == nil && run.Command[0] != want:
		h.t.Errorf("%q means the run %q, want %q", name, run.Command[0], want)
	}
}

func TestEveryRunIsListedOnceWhereverItIs(t *testing.T) {
	h := newHistory(t)
	h.wantList("")
	h.add(storedRun{label: "first", job: "5"})
	h.add(storedRun{label: "elsewhere", job: "6", dir: "out"})
	h.add(storedRun{label: "requeued", job: "5"})
	h.add(storedRun{label: "same-dir", job: "7", dir: "out"})
	h.add(storedRun{label: "agent", job: "5", isAgent: true})
	h.add(storedRun{label: "agent-elsewhere", job: "7", dir: "out", isAgent: true})
	h.add(storedRun{label: "agent-without-leader", job: "8", isAgent: true})
	h.add(storedRun{label: "dir-in-state", dir: filepath.Join(h.state, runsDir, "mine")})
	_ = os.RemoveAll(h.add(storedRun{label: "deleted", job: "9", dir: "gone"}))
	h.add(storedRun{label: "no-slurm"})

	h.wantList("no-slurm dir-in-state agent-without-leader same-dir requeued elsewhere first")
	h.wantList("requeued elsewhere first", "5", "6", "5", "out/events.jsonl")
	if _, err := ListNamed([]string{"5", "4"}, Brief); !strings.Contains(fmt.Sprint(err), "for job 4") {
		t.Errorf("got %v", err)
	}
	h.wantRead("5", "requeued")
	h.wantRead("6", "elsewhere")
	h.wantRead("7", "same-dir")
	h.wantRead("8", "agent-without-leader")
	if _, err := ReadJob("9"); !errors.Is(err, ErrNoRunOfJob) {
		t.Errorf("got %v", err)
	}
	runs, _ := List(Brief)
	for _, run := range runs {
		h.wantRead(run.ShortPath, run.Command[0])
	}
}

func TestADirectoryThatIsUsedAgainDoesNotPassForTheOldJob(t *testing.T) {
	h := newHistory(t)
	_ = os.RemoveAll(h.add(storedRun{label: "old", job: "5", dir: "out"}))
	h.add(storedRun{label: "new", job: "6", dir: "out"})
	h.wantList("new")
	h.wantRead("5", "no run is recorded for job 5")
}

func TestIDsOfAnArray(t *testing.T) {
	h := newHistory(t)
	h.add(storedRun{label: "six", job: "5_6", rawID: "11"})
	h.wantRead("5", "six")
	h.add(storedRun{label: "last", job: "5_70", rawID: "5"})
	h.add(storedRun{label: "seven", job: "5_7", rawID: "12", dir: "out"})
	h.add(storedRun{label: "other", job: "55_7", rawID: "56"})
	for name, want := range map[string]string{
		"5_6": "six", "11": "six", "5_7": "seven", "12": "seven", "5_70": "last",
		"5":   "the job is an array; name one task, such as 5_7",
		"5_8": "no run is recorded for job 5_8",
	} {
		h.wantRead(name, want)
	}
	h.wantList("seven last six", "5")
	t.Setenv("SLURM_JOB_ID", "5")
	h.wantRead("5", "last")

	h.add(storedRun{label: "reused", job: "5"})
	h.wantRead("5", "reused")
}

func TestAJobMeansItsRunThatIsGoingOn(t *testing.T) {
	h := newHistory(t)
	h.add(storedRun{label: "training", job: "5", change: byThisProcess, events: []Event{}})
	h.add(storedRun{label: "short-step", job: "5"})
	h.wantRead("5", "training")
}

func TestAFileOrFolderWithTheNameOfAJob(t *testing.T) {
	h := newHistory(t)
	h.add(storedRun{label: "job", job: "5"})
	h.write("5/model.pt", "")
	h.wantRead("5", "job")
	h.add(storedRun{label: "logs-to-its-id", job: "7"})
	h.write("7", "step 1\n")
	h.wantRead("7", "logs-to-its-id")
	if IsForReplay("5") || IsForReplay("7") || !IsForReplay("6") {
		t.Error("analyze must read a log or a folder of logs, and take any other number for a job")
	}
	h.add(storedRun{label: "folder", dir: "5"})
	h.wantRead("5", "folder")
	if run, err := ReadJob("5"); err != nil || run.Command[0] != "job" {
		t.Errorf("got %+v, %v", run, err)
	}
}

func TestTheFolderNamesTheJobOfAnOldRun(t *testing.T) {
	h := newHistory(t)
	h.add(storedRun{label: "old", job: "4711", change: withoutJob})
	h.add(storedRun{label: "requeued", job: "4711", change: withoutJob})
	h.add(storedRun{label: "numbered", dir: "runs/4711"})
	h.wantList("requeued old", "4711")
	if run, _ := Read("4711"); run.Slurm.ID != "4711" {
		t.Errorf("the job is %+v", run.Slurm)
	}
}

func TestBadFoldersHideNoRun(t *testing.T) {
	h := newHistory(t)
	h.add(storedRun{label: "good", job: "5"})
	runs := filepath.Join(h.state, runsDir)
	h.write(filepath.Join(runs, "notes.txt"), "")
	h.write(filepath.Join(runs, "foreign", "model.pt"), "")
	h.write(filepath.Join(runs, "folder", eventsFile, "file"), "")
	h.write(filepath.Join(h.state, elsewhereDir, "file"), "")
	h.write(filepath.Join(runs, "6", eventsFile), "")
	h.write(filepath.Join(runs, "7", eventsFile), `{"event":"run-started","format":2}`)
	h.wantList("unreadable unreadable good")
	h.wantRead("7", "needs a newer stepwatch")
}

func TestAHungFileSystemHidesNoOtherRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hung := make(chan struct{})
		defer close(hung)
		runs, err := readEach([]string{"a/log", "hung/log", "b/log"}, func(log string) *Run {
			if log == "hung/log" {
				<-hung
			}
			return &Run{Command: []string{log}}
		})
		if labelsOf(runs) != "a/log b/log" || !strings.Contains(fmt.Sprint(err), "of hung does not answer") {
			t.Errorf("got %q, %v", labelsOf(runs), err)
		}
	})
}

func TestStates(t *testing.T) {
	h := newHistory(t)
	exit := func(code int) Event { return Event{Kind: RunEnded, ExitCode: &code} }
	term := Event{Kind: Signalled, Message: "received SIGTERM"}
	limit := Event{Kind: TimeLimitReached, Message: "the limit"}
	for _, c := range []struct {
		want   string
		events []Event
	}{
		{Finished, []Event{{Kind: Signalled, Message: "received SIGUSR1"}, exit(0)}},
		{Failed, []Event{exit(143)}},
		{Cancelled, []Event{term, exit(0)}},
		{Cancelled, []Event{term}},
		{OutOfTime, []Event{term, limit, exit(143)}},
		{OutOfTime, []Event{term, limit}},
		{"requeued", []Event{limit, {Kind: RunEnded, ExitCode: new(75), Outcome: OutcomeRequeued}}},
		{"cordoned", []Event{
			{Kind: RunEnded, ExitCode: new(75), Outcome: OutcomeRequeued},
			{Kind: RunEnded, ExitCode: new(75), Outcome: OutcomeCordoned},
		}},
		{Dead, []Event{}},
	} {
		if run, _ := Read(h.add(storedRun{events: c.events})); run.State != c.want {
			t.Errorf("the state is %s, want %s, after %+v", run.State, c.want, c.events)
		}
	}

	// From another machine, only a fresh status shows that a run is alive.
	dir := h.add(storedRun{events: []Event{}})
	now := time.Now()
	status, _ := json.Marshal(Status{Time: now, State: Running})
	h.write(filepath.Join(dir, statusFile), string(status))
	if run, _ := Read(dir); run.State != Running || !run.LastSeen.Equal(now) {
		t.Errorf("got %+v", run)
	}
	status, _ = json.Marshal(Status{Time: now, State: Ended})
	h.write(filepath.Join(dir, statusFile), string(status))
	if run, _ := Read(dir); run.State != Running {
		t.Errorf("a status file has ended the run: %+v", run)
	}
}

func TestAListedRunLacksOnlyTheDetail(t *testing.T) {
	newHistory(t)
	w := Create("", true, func(err error) { t.Error(err) })
	w.Append(Event{Kind: RunStarted, Format: Format})
	group := diagnose.Group{Ranks: []int{1}, Frames: []stacks.Frame{{Function: "]"}}, Hosts: []string{"gpu2"}}
	incident := NewIncident(time.Now(), diagnose.Diagnosis{Groups: []diagnose.Group{group}}, []stacks.Process{{PID: 7}})
	incident.Output = []string{"]", "\n" + processesStart + "\n"}
	w.SaveIncident(incident, "", encoded(""))
	w.Append(Event{Kind: RunEnded, ExitCode: new(0)})
	w.Close(time.Minute)

	want, _ := Read("")
	wantListed := func(detail Detail) {
		t.Helper()
		if listed, _ := List(detail); !reflect.DeepEqual(listed[0], want) {
			t.Errorf("got %+v, want %+v", listed[0], want)
		}
	}
	want.Incidents[0].Processes = []stacks.Process{}
	wantListed(WithoutProcesses)
	want.Incidents[0].Output = []string{}
	want.Incidents[0].Groups[0].Frames = []stacks.Frame{}
	wantListed(Brief)

	fields := reflect.VisibleFields(reflect.TypeFor[Incident]())
	if last := fields[len(fields)-1].Name; last != "Processes" {
		t.Errorf("a list would lack the field %s, because it is stored after the processes", last)
	}
}

func TestProgressIsDecodedAsPackageJSONWould(t *testing.T) {
	at := time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC)
	stored := Event{Time: at, Kind: Progressed, Attempt: 12, Step: new(int64(-3))}
	line, _ := json.Marshal(stored)
	if event, isProgress := decodeProgress(line); !isProgress || !reflect.DeepEqual(event, stored) {
		t.Errorf("%s gives %+v", line, event)
	}
	for size := range len(line) {
		if _, isProgress := decodeProgress(line[:size]); isProgress {
			t.Errorf("%s passes for a whole event", line[:size])
		}
	}
	withLaterKey := slices.Concat(line[:len(line)-1], []byte(`,"loss":1}`))
	if event, _ := decodeEvent(withLaterKey, &redactionRepairer{}); !reflect.DeepEqual(event, stored) {
		t.Errorf("%s gives %+v", withLaterKey, event)
	}
}

func TestOnlyOldLinksArePruned(t *testing.T) {
	h := newHistory(t)
	wantLinks := func(count int) {
		t.Helper()
		if entries, _ := os.ReadDir(filepath.Join(h.state, elsewhereDir)); len(entries) != count {
			t.Errorf("there are %d links, want %d", len(entries), count)
		}
	}
	for range maxRuns + 1 {
		linkExternalLog("gone", time.Now().Add(-2*minLinkAge))
	}
	wantLinks(maxRuns + 1)
	h.add(storedRun{label: "kept", dir: "out"})
	h.add(storedRun{label: "latest"})
	wantLinks(keptRuns)
	h.wantList("latest kept")
}
