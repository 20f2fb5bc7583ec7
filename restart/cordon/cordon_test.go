package cordon

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

// withoutScheduler gives a test an empty state directory, and hides any real scheduler from the test.
func withoutScheduler(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	for _, name := range []string{
		"SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME",
		"KUBECONFIG", "KUBERNETES_SERVICE_HOST",
	} {
		t.Setenv(name, "")
	}
}

// messages collects what the user is told.
type messages []string

func (m *messages) add(message string) { *m = append(*m, message) }

func (m *messages) want(t *testing.T, pattern string) {
	t.Helper()
	if text := strings.Join(*m, "\n"); !regexp.MustCompile(pattern).MatchString(text) {
		t.Errorf("the user is told %q, want a match of %q", text, pattern)
	}
	*m = nil
}

func TestReserveKeepsToTheLimit(t *testing.T) {
	withoutScheduler(t)
	config := Config{Mode: Avoid, MaxCordons: 2, Job: "7"}
	for _, node := range []string{"a", "b", "a"} {
		must(t, config.Reserve(node))
	}
	wantError(t, config.Reserve("c"), "this job has already cordoned a, b")

	list, _ := UserList()
	_, err := list.Clear("a")
	must(t, err)
	must(t, config.Reserve("c"))

	wantError(t, Config{Mode: Off, MaxCordons: 2}.Reserve("a"), "--cordon is off")
	wantError(t, Config{Mode: Avoid, Job: "8"}.Reserve("a"), "--max-cordons is 0")
}

func TestCordonedNodeIsReportedAtTheNextStart(t *testing.T) {
	withoutScheduler(t)
	config := Config{Mode: Drain, For: time.Hour, MaxCordons: 1, Job: "7"}
	var told messages
	if !config.Cordon(t.Context(), Entry{Node: "a", Reason: "Xid 79"}, told.add) {
		t.Error("the job may not be requeued")
	}
	told.want(t, `^a is on your list of bad nodes until 2.*\ncannot drain a, so it is only avoided: .* neither Slurm`)

	config.LeaveIfCordoned(t.Context(), "a", told.add)
	told.want(t, `^warning: a is on your list of bad nodes: Xid 79; once it is repaired, run stepwatch nodes clear a$`)
	config.LeaveIfCordoned(t.Context(), "b", told.add)
	told.want(t, `^$`)
	t.Setenv("SLURM_RESTART_COUNT", "1")
	config.LeaveIfCordoned(t.Context(), "b", told.add)
	told.want(t, `^this job has left a: Xid 79$`)
}

func TestWithoutAListSlurmsCountLimitsTheRequeues(t *testing.T) {
	withoutScheduler(t)
	notADirectory := filepath.Join(t.TempDir(), "file")
	writeFile(t, notADirectory, "")
	t.Setenv("XDG_STATE_HOME", notADirectory)
	t.Setenv("SLURM_JOB_ID", "7")
	config := Config{Mode: Drain, MaxCordons: 2, Job: "7"}
	must(t, config.Reserve("a"))
	for requeues, want := range map[string]bool{"1": true, "2": false} {
		t.Setenv("SLURM_RESTART_COUNT", requeues)
		var told messages
		if got := config.Cordon(t.Context(), Entry{Node: "a"}, told.add); got != want {
			t.Errorf("after %s requeues, mayRequeue is %v", requeues, got)
		}
		told.want(t, `^cannot add a to the node list.*\ncannot drain a.*cannot be counted against --max-cordons$`)
	}
}

func TestTasksOfAnArrayShareANameButNotAnID(t *testing.T) {
	withoutScheduler(t)
	if JobName([]string{"a b"}) == JobName([]string{"a", "b"}) {
		t.Error("two commands have the same name")
	}
	t.Setenv("SLURM_JOB_ID", "12")
	t.Setenv("SLURM_ARRAY_JOB_ID", "10")
	t.Setenv("SLURM_ARRAY_TASK_ID", "2")
	t.Setenv("SLURM_CLUSTER_NAME", "west")
	if SlurmJobID() != "10_2" || JobName(nil) != "west-10" {
		t.Errorf("the ID is %s, and the name is %s", SlurmJobID(), JobName(nil))
	}
}
