package cordon

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// These errors have Slurm's wording.
var (
	errControllerDown = errors.New("slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
	errAnswerLost     = errors.New("scontrol: Unexpected message received for job 7")
	errRefused        = errors.New("slurm_update error: Invalid user id")
)

// slurmCall is a call that a test expects, with Slurm's answer.
type slurmCall struct {
	command string
	output  string
	err     error
}

// scriptedSlurm returns a client that expects exactly the given calls, in order.
func scriptedSlurm(t *testing.T, calls ...slurmCall) slurmClient {
	t.Cleanup(func() {
		if len(calls) > 0 {
			t.Errorf("%q was not run", calls[0].command)
		}
	})
	run := func(_ context.Context, argv ...string) (string, error) {
		command := strings.Join(argv, " ")
		if len(calls) == 0 || calls[0].command != command {
			t.Fatalf("%q was run, but the calls that remain are %v", command, calls)
		}
		call := calls[0]
		calls = calls[1:]
		return call.output, call.err
	}
	runScript := func(ctx context.Context, script string) error {
		_, err := run(ctx, script)
		return err
	}
	return slurmClient{runOnce: run, runScript: runScript}
}

// showJob describes a running batch job. The given fields take precedence, and the job's name imitates a field.
func showJob(fields string) slurmCall {
	return slurmCall{
		command: "scontrol show job 7",
		output: "JobId=7 JobName=x Requeue=0\n   " + fields + " JobState=RUNNING Requeue=1 Restarts=2 BatchFlag=1\n" +
			"   Partition=all ReqNodeList=(null) ExcNodeList=(null) NumNodes=1 MinMemoryNode=0\n",
	}
}

func TestPlanRequeue(t *testing.T) {
	const dryRun = "sbatch --test-only --wrap=true --partition=all --nodes=1"
	listNodes := slurmCall{command: "sinfo --noheader --Node --format=%N --partition=all", output: "a\nb\nc\n"}
	expandA := slurmCall{command: "scontrol show hostnames a", output: "a\n"}
	refusedWithoutA := slurmCall{command: dryRun + " --exclude=a", err: errRefused}

	tests := []struct {
		name        string
		calls       []slurmCall
		wantExclude string
		wantError   string
	}{{
		name: "earlier exclusions and the job's needs are kept",
		calls: []slurmCall{
			showJob("ExcNodeList=b TresPerNode=gres:gpu:8"),
			listNodes,
			{command: "scontrol show hostnames b,a", output: "b\na\n"},
			{command: dryRun + " --gres=gpu:8 --exclude=b,a"},
		},
		wantExclude: "b,a",
	}, {
		name: "an outage is not taken for a refusal",
		calls: []slurmCall{
			{command: "scontrol show job 7", err: errControllerDown},
			showJob(""),
			listNodes,
			expandA,
			{command: dryRun + " --exclude=a", err: errControllerDown},
			{command: dryRun + " --exclude=a"},
		},
		wantExclude: "a",
	}, {
		name:        "the site refuses every dry run",
		calls:       []slurmCall{showJob(""), listNodes, expandA, refusedWithoutA, {command: dryRun, err: errRefused}},
		wantExclude: "a",
	}, {
		name:      "only the bad node fits",
		calls:     []slurmCall{showJob(""), listNodes, expandA, refusedWithoutA, {command: dryRun}},
		wantError: "no other node has what it needs",
	}, {
		name:      "too few nodes are left",
		calls:     []slurmCall{showJob("NumNodes=3-4"), listNodes, expandA},
		wantError: "it needs 3 nodes, and partition all would have 2 left",
	}, {
		name:      "Slurm knows the node by another name",
		calls:     []slurmCall{showJob(""), {command: listNodes.command, output: "b\n"}},
		wantError: "set --node-name",
	}, {
		name:      "the job asks for the bad node",
		calls:     []slurmCall{showJob("ReqNodeList=a"), expandA},
		wantError: "it asks for a with --nodelist",
	}, {
		name:      "salloc",
		calls:     []slurmCall{showJob("BatchFlag=0")},
		wantError: "only a job from sbatch",
	}, {
		name:      "no-requeue",
		calls:     []slurmCall{showJob("Requeue=0")},
		wantError: "submit with --requeue",
	}}
	for _, test := range tests {
		runWithFakeClock(t, test.name, func(t *testing.T) {
			plan, err := scriptedSlurm(t, test.calls...).planRequeue(t.Context(), "7", []string{"a"})
			wantError(t, err, test.wantError)
			if err == nil && *plan != (Requeue{Job: "7", Exclude: test.wantExclude, Restarts: 2}) {
				t.Errorf("the plan is %+v", *plan)
			}
		})
	}
}

func runWithFakeClock(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func TestRequeueIsRepeatedOnlyIfItHasNotTakenEffect(t *testing.T) {
	const exclude = "update JobId=7 ExcNodeList=a\n"
	const both = "requeue 7\n" + exclude
	lost := slurmCall{command: both, err: errAnswerLost}
	stillDown := slurmCall{command: "scontrol show job 7", err: errControllerDown}
	_, errTerminated := runCommand(t.Context(), "sh", "-c", "kill -TERM $$")
	terminated := slurmCall{command: "scontrol show job 7", err: errTerminated}

	tests := []struct {
		name      string
		calls     []slurmCall
		wantError string
	}{
		{"success", []slurmCall{{command: both}}, ""},
		{"a refusal", []slurmCall{{command: both, err: errRefused}}, "Invalid user id"},
		{"the request was lost", []slurmCall{lost, stillDown, showJob(""), {command: both}}, ""},
		{"the job is pending", []slurmCall{lost, showJob("JobState=PENDING"), {command: exclude}}, ""},
		{"a late requeue", []slurmCall{lost, terminated, showJob("JobState=COMPLETING"), {command: exclude}}, ""},
		{"the job has started again", []slurmCall{lost, showJob("Restarts=3")}, ""},
		{"the user has cancelled the job", []slurmCall{lost, showJob("JobState=CANCELLED")}, "already CANCELLED"},
	}
	for _, test := range tests {
		runWithFakeClock(t, test.name, func(t *testing.T) {
			err := scriptedSlurm(t, test.calls...).requeue(t.Context(), Requeue{Job: "7", Exclude: "a", Restarts: 2})
			wantError(t, err, test.wantError)
		})
	}
}

func TestSlurmDrain(t *testing.T) {
	showNode := func(lines string) slurmCall {
		return slurmCall{command: "scontrol show node a", output: "NodeName=a\n   " + lines + "\n"}
	}
	const update = "scontrol update NodeName=a State=DRAIN Reason="
	const othersReason = "\n   Reason=new fans [root@2026-01-01T00:00:00]"
	idle := showNode("State=IDLE")

	tests := []struct {
		name  string
		calls []slurmCall
		want  string
	}{{
		name:  "a lost answer is retried",
		calls: []slurmCall{idle, {command: update + "'x'", err: errAnswerLost}, {command: update + "'x'"}},
		want:  "drained a in Slurm",
	}, {
		name:  "a refusal is not retried",
		calls: []slurmCall{idle, {command: update + "'x'", err: errRefused}},
		want:  errRefused.Error(),
	}, {
		name:  "another's reason is kept",
		calls: []slurmCall{showNode("State=DOWN" + othersReason), {command: update + "new fans"}},
		want:  "drained a in Slurm",
	}, {
		name:  "a draining node is left alone",
		calls: []slurmCall{showNode("State=IDLE+DRAIN" + othersReason)},
		want:  "Slurm is already draining a: new fans [root@2026-01-01T00:00:00]",
	}}
	for _, test := range tests {
		runWithFakeClock(t, test.name, func(t *testing.T) {
			got, err := scriptedSlurm(t, test.calls...).drain(t.Context(), "a", `"x"`)
			if err != nil {
				got = err.Error()
			}
			if got != test.want {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
}

func TestRetriesEndAtTheDeadlineWithTheSchedulersError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), SchedulerTimeout)
		defer cancel()
		start := time.Now()
		var tries []time.Duration
		err := retry(ctx, isTransientSlurmError, func() error {
			tries = append(tries, time.Since(start))
			return errControllerDown
		})
		if !errors.Is(err, errControllerDown) || time.Since(start) != SchedulerTimeout {
			t.Errorf("the retries end after %v with %v", time.Since(start), err)
		}
		if len(tries) < 8 || len(tries) > 20 || slices.Max(tries) < SchedulerTimeout-2*maxRetryDelay {
			t.Errorf("the call was tried at %v", tries)
		}
	})
}

func TestRequeuePermission(t *testing.T) {
	withoutScheduler(t)
	if scriptedSlurm(t).requeuePermission(t.Context(), "JobRequeue     = 0\n").Remedy == "" {
		t.Error("the cluster's default is ignored outside a job")
	}
	t.Setenv("SLURM_JOB_ID", "7")
	if scriptedSlurm(t, showJob("")).requeuePermission(t.Context(), "JobRequeue     = 0\n").Remedy != "" {
		t.Error("the job's own --requeue is ignored")
	}
}
