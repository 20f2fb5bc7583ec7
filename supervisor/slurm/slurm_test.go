package slurm

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("the error is %v, want %q", err, text)
	}
}

func TestParseID(t *testing.T) {
	for text, want := range map[string]string{
		"5": "5 ", "5_7": "5_7 ", "5+1": "5+1 ", "5.0": "5 0", "5_7.batch": "5_7 batch", " 005\n": "5 ",
		"": "", "0": "", "-5": "", "5,6": "", "5_[1-3]": "", "5_": "", "5.x": "", "train": "", "5 --me": "",
	} {
		job, step, isID := ParseID(text)
		if got := job + " " + step; isID != (want != "") || isID && got != want {
			t.Errorf("%q gives %q and %v, want %q", text, got, isID, want)
		}
	}
}

func TestChooseEntries(t *testing.T) {
	const pendingTasks = "5|5_[8-9%2]|PENDING|7|ada|\n"
	for _, c := range []struct{ queue, wantRawIDs, wantError string }{
		{queue: "CLUSTER: big\n5|5|RUNNING|7|ada|gpu[1-2]\n", wantRawIDs: "5"},
		{queue: pendingTasks + "6|5_7|RUNNING|7|ada|gpu1\n9|5_6|FAILED|7|ada|gpu1\n", wantRawIDs: "6"},
		{queue: "5|5+0|RUNNING|7|ada|gpu1\n6|5+1|RUNNING|7|ada|gpu2\n", wantRawIDs: "5 6"},
		{queue: "6|5_6|RUNNING|7|ada|gpu1\n5|5_7|RUNNING|7|ada|gpu1\n", wantError: "2 running tasks; name one"},
		{queue: "9|5_6|FAILED|7|ada|gpu1\n" + pendingTasks, wantError: "it has not started"},
		{queue: "5|5|SUSPENDED|7|ada|gpu1\n", wantError: "it is paused"},
		{queue: "5|5|COMPLETING|7|ada|gpu1\n", wantError: "it has ended (its state is COMPLETING)"},
		{queue: "5|5|RUNNING|8|bob|gpu1\n", wantError: "it belongs to bob"},
		{queue: "", wantError: "no job with that id"},
	} {
		entries, err := chooseEntries(parseQueue(c.queue), 7)
		var rawIDs []string
		for _, entry := range entries {
			rawIDs = append(rawIDs, entry.rawID)
		}
		if got := strings.Join(rawIDs, " "); got != c.wantRawIDs {
			t.Errorf("%q gives the jobs %q, want %q", c.queue, got, c.wantRawIDs)
		}
		wantError(t, err, c.wantError)
	}
}

func TestOnlyTheWayToTheClusterIsInherited(t *testing.T) {
	kept := []string{"PATH=/bin", "SLURM_CONF=/etc/s.conf", "SLURM_CLUSTERS=big", "MY_SLURM_NOTE=1"}
	dropped := []string{
		"SLURM_JOB_ID=4", "SLURM_NTASKS=8", "SRUN_CPUS_PER_TASK=4", "SQUEUE_STATES=PD", "SLURMD_NODENAME=a",
		"_SLURM_SPANK_OPTION_pyxis_container_image=x", "PYXIS_CONTAINER_IMAGE=x",
	}
	if got := withoutOptions(slices.Concat(dropped, kept)); !slices.Equal(got, kept) {
		t.Errorf("got %q", got)
	}
}

func TestParseListedProcesses(t *testing.T) {
	got := parseListedProcesses("PID      JOBID    STEPID   LOCALID GLOBALID\n" +
		"41       5        batch    0       0       \n" +
		"-1       5        extern   0       0       \n" +
		"50       5        2+1      1       3       \n" +
		"51       5        2+1      -       -       \n")
	want := []listedProcess{{41, "batch", 0}, {-1, "extern", 0}, {50, "2", 3}, {51, "2", notATask}}
	if !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

// taskLines returns what srun prints for a task. body is the output of stepwatch.
func taskLines(label int, node, body, exitCode string) []string {
	text := fmt.Sprintf("the prolog says 7: hello\n%s %s\n%s\n%s %s\nthe epilog says goodbye",
		nodeMarker, node, body, exitMarker, exitCode)
	var lines []string
	for line := range strings.SplitSeq(text, "\n") {
		lines = append(lines, fmt.Sprintf("%2d: %s\n", label, line))
	}
	return lines
}

func encoded(t *testing.T, reply envelope[[]byte]) string {
	t.Helper()
	var text strings.Builder
	if err := writeReply(&text, reply); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestLargeRepliesOfManyNodesAreToldApart(t *testing.T) {
	var nodes []string
	var replies [][]byte
	var tasks [][]string
	for label := range 12 {
		reply := make([]byte, 100<<10)
		_, _ = rand.Read(reply)
		nodes = append(nodes, fmt.Sprint("gpu", 20-label))
		replies = append(replies, reply)
		tasks = append(tasks, taskLines(label, nodes[label], encoded(t, envelope[[]byte]{Reply: reply}), "0"))
	}
	mixed := []byte("srun is a wrapper at this site\n")
	for line := range tasks[0] {
		for _, lines := range tasks {
			if len(lines[line]) >= 1024 {
				t.Fatalf("Slurm would split a line of %d bytes", len(lines[line]))
			}
			mixed = append(mixed, lines[line]...)
		}
	}

	allFinished := false
	output := newStepOutput(nodes, func() { allFinished = true })
	for chunk := range slices.Chunk(mixed, 777) {
		_, _ = output.Write(chunk)
	}
	if !allFinished {
		t.Error("the end of the last task was missed")
	}
	for i, result := range output.results("/bin/stepwatch", nil) {
		if reply, err := decodeReply[[]byte](result); err != nil || !bytes.Equal(reply, replies[i]) {
			t.Errorf("%s has a reply of %d bytes, and the error %v", result.node, len(reply), err)
		}
	}
}

func TestEveryFailureOfATaskIsExplained(t *testing.T) {
	good := encoded(t, envelope[[]byte]{Reply: []byte(rand.Text())})
	refusal := encoded(t, envelope[[]byte]{Error: "the node's own error"})
	for want, lines := range map[string][]string{
		"cannot run /x there (not found); install": taskLines(0, "a", "/x: 1: /x: not found", "127"),
		"exit code 1: /x: GLIBC_2.34 not found":    taskLines(0, "a", "/x: GLIBC_2.34 not found\nmore", "1"),
		"no memory to spare":                       taskLines(0, "a", "Killed", "137"),
		"the node's own error":                     taskLines(0, "a", refusal, "0"),
		"arrived damaged":                          taskLines(0, "a", good[:len(good)-9], "0"),
		"without an answer":                        taskLines(0, "a", good, "0")[:4],
	} {
		output := newStepOutput([]string{"a"}, func() {})
		_, _ = output.Write([]byte(strings.Join(lines, "")))
		_, err := decodeReply[[]byte](output.results("/x", nil)[0])
		wantError(t, err, want)
	}
}

func TestATaskThatSrunHasKilledIsWorthAnotherTry(t *testing.T) {
	output := newStepOutput([]string{"a", "b"}, func() {})
	_, _ = output.Write([]byte(strings.Join(taskLines(0, "a", "Killed", exitKilled), "")))
	results := output.results("/x", errors.New("the launch has failed on b"))
	if unreached := unfinishedNodes(results); !slices.Equal(unreached, []string{"a", "b"}) {
		t.Errorf("the unreached nodes are %q", unreached)
	}
}

// runWithFaultyNodes runs steps that all fail if they have a faulty node. It returns the nodes that were not reached.
func runWithFaultyNodes(ctx context.Context, count int, isFaulty func(string) bool) (unreached []string, steps int) {
	var nodes []string
	for i := range count {
		nodes = append(nodes, fmt.Sprint("gpu", i))
	}
	var stepCount atomic.Int32
	results := runWithRetries(ctx, nodes, func(_ context.Context, nodes []string) (results []taskResult) {
		stepCount.Add(1)
		for _, node := range nodes {
			results = append(results, taskResult{node: node, finished: !slices.ContainsFunc(nodes, isFaulty)})
		}
		return results
	})
	return unfinishedNodes(results), int(stepCount.Load())
}

func TestAFaultyNodeHidesNoOtherNode(t *testing.T) {
	for _, c := range []struct {
		name                     string
		nodes                    int
		isFaulty                 func(string) bool
		wantUnreached, wantSteps int
	}{
		{"no fault", 256, func(string) bool { return false }, 0, 1},
		{"one fault", 256, func(node string) bool { return node == "gpu77" }, 1, 1 + 2*maxStepsAtOnce},
		{"all fail", 256, func(string) bool { return true }, 256, 1 + maxStepsAtOnce},
		{"one node is asked once", 1, func(string) bool { return true }, 1, 1},
	} {
		unreached, steps := runWithFaultyNodes(t.Context(), c.nodes, c.isFaulty)
		if len(unreached) != c.wantUnreached || steps != c.wantSteps {
			t.Errorf("%s: %d steps have left %d nodes unreached", c.name, steps, len(unreached))
		}
	}
}
