package replay

import (
	"flag"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/machine"
)

var update = flag.Bool("update", false, "rewrite the indented lines of each want.txt")

// fixtureDirs returns the folders in testdata that hold evidence or a want.txt.
func fixtureDirs(t *testing.T) []string {
	t.Helper()
	var dirs []string
	err := filepath.WalkDir("testdata", func(path string, _ fs.DirEntry, err error) error {
		isPart := filepath.Base(path) == wantFile || strings.HasSuffix(path, record.EvidenceExtension)
		if isPart && !slices.Contains(dirs, filepath.Dir(path)) {
			dirs = append(dirs, filepath.Dir(path))
		}
		return err
	})
	if err != nil || len(dirs) == 0 {
		t.Fatalf("there is no fixture: %v", err)
	}
	return dirs
}

// wantedOutcomes returns the text of a fixture's want.txt, and the outcome that it gives for each evidence file.
func wantedOutcomes(t *testing.T, dir string) (text string, outcomes map[string]string) {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, wantFile))
	if err != nil {
		t.Fatal(err)
	}
	text, _, _ = transform.String(unicode.BOMOverride(transform.Nop), string(data))
	outcomes = map[string]string{}
	for line := range strings.Lines(text) {
		isIndented := strings.TrimLeft(line, " \t") != line
		if name, outcome, found := strings.Cut(line, ":"); found && !isIndented {
			outcomes[name] = strings.TrimSpace(outcome)
		}
	}
	return text, outcomes
}

func TestFixtures(t *testing.T) {
	rules := diagnose.NewRules()
	for _, dir := range fixtureDirs(t) {
		t.Run(strings.TrimPrefix(dir, "testdata/"), func(t *testing.T) {
			t.Parallel()
			checkFixture(t, rules, dir)
		})
	}
}

func checkFixture(t *testing.T, rules *diagnose.Rules, dir string) {
	want, outcomes := wantedOutcomes(t, dir)
	files, err := record.FindEvidence(dir)
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	for _, file := range files {
		names = append(names, file.Name)
	}
	if listed := slices.Sorted(maps.Keys(outcomes)); !slices.Equal(listed, slices.Sorted(slices.Values(names))) {
		t.Fatalf("%s has outcomes for %q, but the evidence files are %q", wantFile, listed, names)
	}
	var got string
	for _, file := range files {
		result, err := FromFile(rules, file.Path)
		if err != nil {
			t.Fatal(err)
		}
		if result.Outcome.String() != outcomes[file.Name] {
			t.Errorf("want %s, but the replay gives\n%s", outcomes[file.Name], result.Text(file.Name))
		}
		got += wantEntry(file.Name, outcomes[file.Name], result)
	}
	// People edit the file, so its white space does not count.
	sameWords := slices.Equal(strings.Fields(got), strings.Fields(want))
	switch {
	case t.Failed() || sameWords:
	case *update:
		if err := os.WriteFile(filepath.Join(dir, wantFile), []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	default:
		t.Errorf("the outcomes hold, but the details have changed; if they are right, run with -update:\n%s", got)
	}
}

func TestEveryCauseAndTriggerHasAFixture(t *testing.T) {
	var all string
	for _, dir := range fixtureDirs(t) {
		_, outcomes := wantedOutcomes(t, dir)
		for _, outcome := range outcomes {
			all += "\n" + outcome
		}
	}
	for _, cause := range declaredValues(t, "Cause") {
		if !strings.Contains(all, "\n"+cause+",") {
			t.Errorf("no fixture has the cause %s", cause)
		}
	}
	for _, trigger := range declaredValues(t, "Trigger") {
		if !strings.Contains(all, "trigger "+trigger+",") {
			t.Errorf("no fixture has the trigger %s", trigger)
		}
	}
}

// declaredValues returns the constants of one of package diagnose's string types.
func declaredValues(t *testing.T, typeName string) []string {
	t.Helper()
	declaration := regexp.MustCompile(`(?m)^\t\w+ +` + typeName + ` = "([\w-]+)"`)
	paths, _ := filepath.Glob("../../diagnose/*.go")
	var values []string
	for _, path := range paths {
		source, _ := os.ReadFile(path)
		for _, match := range declaration.FindAllSubmatch(source, -1) {
			values = append(values, string(match[1]))
		}
	}
	if len(values) == 0 {
		t.Fatalf("package diagnose declares no %s", typeName)
	}
	return values
}

// The fixtures that the tests below change.
const (
	sleepingRank   = "CatalogueHangs/torchrun/sleeping_rank"
	longEvaluation = "CatalogueHealthy/torchrun/evaluation_on_rank_0"
)

func readFixture(t *testing.T, name string) *evidence.File {
	t.Helper()
	file, err := evidence.Read(filepath.Join("testdata", name+record.EvidenceExtension))
	if err != nil {
		t.Fatal(err)
	}
	return file
}

// The remaining tests change the evidence, to show that the replay works the outcome out and does not just repeat it.

func TestTheDiagnosisFollowsTheStacks(t *testing.T) {
	file := readFixture(t, sleepingRank+"/incident-0001")
	for i := range file.Tables.Frames {
		if frame := &file.Tables.Frames[i]; frame.Function == "<lambda>" {
			frame.Function = "_try_get_data"
			frame.File = "/site-packages/torch/utils/data/dataloader.py"
		}
	}
	result := FromEvidence(diagnose.NewRules(), file)
	if result.Same || result.Outcome.Cause != diagnose.Dataloader || result.Recorded.Cause != diagnose.RankStuck {
		t.Errorf("got\n%s", result.Text("the changed file"))
	}
}

func TestWorkIsWorkedOutFromTheSamples(t *testing.T) {
	file := readFixture(t, longEvaluation+"/"+longestPause(t, longEvaluation))
	// Every look now finds the processes of the first look, although the nodes still say that the job is working.
	var first [][]int
	for _, input := range file.Segments[0].Inputs {
		if input.Look != nil && first == nil {
			first = input.Look.Processes
		}
		if input.Look != nil {
			input.Look.Processes = first
		}
	}
	result := FromEvidence(diagnose.NewRules(), file)
	if result.Outcome.Trigger != diagnose.TriggerIdle || !slices.Contains(result.Notes, noteWouldHaveKilled) {
		t.Errorf("got\n%s", result.Text("the changed file"))
	}
}

// longestPause returns the name of the fixture's pause with the most looks after the first step.
func longestPause(t *testing.T, fixture string) (name string) {
	t.Helper()
	files, _ := record.FindEvidence(filepath.Join("testdata", fixture))
	mostLooks := 0
	for _, found := range files {
		file := readFixture(t, filepath.Join(fixture, found.Name))
		looks := len(FromEvidence(diagnose.NewRules(), file).Looks)
		if file.Segments[0].State.Attempt.Stepped && looks > mostLooks {
			name = found.Name
			mostLooks = looks
		}
	}
	return name
}

func TestAKillThatWouldNotHappenEndsTheReplay(t *testing.T) {
	file := readFixture(t, sleepingRank+"/incident-0001")
	file.Config.Timeout = time.Hour
	result := FromEvidence(diagnose.NewRules(), file)
	if result.Outcome.String() != "no incident" || !slices.Equal(result.Notes, []string{noteWouldHaveWaited}) {
		t.Errorf("got\n%s", result.Text("the changed file"))
	}
}

func TestAJobsOwnEndIsNotTakenForTheResultOfTheReplaysKill(t *testing.T) {
	file := readFixture(t, sleepingRank+"/incident-0001")
	// The file now says that the run has killed nothing, and that the job has ended by itself.
	for i := range file.Segments[0].Inputs {
		file.Segments[0].Inputs[i].Killed = false
	}
	result := FromEvidence(diagnose.NewRules(), file)
	const want = "rank-stuck, rank 1, trigger idle, action none"
	if result.Outcome.String() != want || !slices.Equal(result.Notes, []string{noteWouldHaveKilled}) {
		t.Errorf("got\n%s", result.Text("the changed file"))
	}
}

func TestAnUnknownActivityIsExplained(t *testing.T) {
	file := readFixture(t, sleepingRank+"/incident-0001")
	for _, input := range file.Segments[0].Inputs {
		if input.Look != nil {
			input.Look.Facts.Nodes[0].ProgressUnread = true
		}
	}
	text := FromEvidence(diagnose.NewRules(), file).Text("the changed file")
	if !strings.Contains(text, "unknown: the job's progress could not be read") {
		t.Errorf("got\n%s", text)
	}
}

func TestAHostMayBeCalledByAnyWordOfAnOutcome(t *testing.T) {
	for _, host := range []string{"rank", "idle", "stop", "running", "healthy"} {
		file := readFixture(t, sleepingRank+"/incident-0001")
		file.Host = host
		anonymised, err := evidence.NewAnonymiser().Anonymise(file)
		if err != nil {
			t.Fatalf("%s: %v", host, err)
		}
		result := FromEvidence(diagnose.NewRules(), anonymised)
		if !result.Same || result.Recorded.String() != file.Outcome.String() || anonymised.Host == host {
			t.Errorf("got\n%s", result.Text("a file from the host "+host))
		}
	}
}

func TestTheDecisionFollowsThePolicy(t *testing.T) {
	file := readFixture(t, sleepingRank+"/incident-0001")
	file.Config.Policy.MaxRestarts = 3
	result := FromEvidence(diagnose.NewRules(), file)
	if result.Outcome.Action != record.ActionRestart || result.Recorded.Action != record.ActionStop {
		t.Errorf("got\n%s", result.Text("the changed file"))
	}
}

func TestAfterAGapTheNodesOwnAnswersAreUsed(t *testing.T) {
	file := readFixture(t, sleepingRank+"/incident-0001")
	// The second segment begins with the last look, and has the state to which the inputs before that look lead.
	whole := file.Segments[0]
	lastLook := 0
	for i, input := range whole.Inputs {
		if input.Killed {
			lastLook = i
		}
	}
	file.Segments[0].Inputs = whole.Inputs[:lastLook]
	m := machine.Restore(file.Config, whole.State)
	for input := range file.LoadSegments()[0].Inputs {
		m.Handle(input.At, input.Event)
	}
	tail := whole
	tail.State = m.State()
	tail.Inputs = whole.Inputs[lastLook:]
	file.Segments[0].Inputs = whole.Inputs[:1]
	file.Segments = append(file.Segments, tail)

	result := FromEvidence(diagnose.NewRules(), file)
	if !result.Same || !slices.Equal(result.Notes, []string{noteGap, noteRecordedWork}) {
		t.Errorf("got\n%s", result.Text("the changed file"))
	}
}

func TestAFixtureNeverOverwritesAnother(t *testing.T) {
	files, _ := record.FindEvidence(filepath.Join("testdata", sleepingRank))
	dir := filepath.Join(t.TempDir(), "case")
	if _, err := WriteFixture(diagnose.NewRules(), dir, files); err != nil {
		t.Fatal(err)
	}
	checkFixture(t, diagnose.NewRules(), dir)
	if _, err := WriteFixture(diagnose.NewRules(), dir, files); err == nil {
		t.Error("a second fixture was written into the same folder")
	}
}
