package diagnose

import (
	"fmt"
	"slices"
	"testing"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// These are stacks of a job that makes steps, in the form that thread takes.
const (
	inForward    = "forward@model.py main@train.py"
	inAugment    = "augment@data.py main@train.py"
	inAllReduce  = "all_reduce@distributed_c10d.py main@train.py"
	awaitsLoader = "_try_get_data@torch/utils/data/dataloader.py main@train.py"
	workerLoop   = " _worker_loop@torch/utils/data/_utils/worker.py"
)

func lookAt(sample Sample) Look { return Look{Nodes: []NodeLook{{Answered: true, Sample: sample}}} }

// withChild gives a rank a child process.
func (e Sample) withChild(rank int, stack string) Sample {
	child := stacks.Process{PID: 200 + len(e.Processes), Parent: 100 + rank, Rank: launcher.NoRank, State: "S"}
	child.Threads = []stacks.Thread{thread(stack)}
	e.Processes = append(e.Processes, child)
	return e
}

// onNodes spreads a job over nodes with two ranks each.
func onNodes(sample Sample) Look {
	look := Look{ManyNodes: true}
	for processes := range slices.Chunk(sample.Processes, 2) {
		name := fmt.Sprint("gpu", len(look.Nodes))
		look.Nodes = append(look.Nodes, NodeLook{Name: name, Answered: true, Sample: Sample{Processes: processes}})
	}
	return look
}

// profileOf takes the looks in turn, for as long as the profile of a job that is four times slower needs samples.
func profileOf(looks ...Look) *Profile {
	rules := NewRules()
	var profile Profile
	for i := 0; profile.NeedsSamples(0.75); i++ {
		profile.Add(rules.ProfileSample(looks[i%len(looks)]))
	}
	return &profile
}

func TestExtraTime(t *testing.T) {
	// mostly returns the looks of a job that spends three quarters of its time in one way.
	mostly := func(slow Sample) []Look {
		usual := job(slices.Repeat([]string{inForward}, len(filter(slow.Processes, isRank)))...)
		return []Look{lookAt(usual), lookAt(slow), lookAt(slow), lookAt(slow)}
	}
	readsNFS := func(e *Sample) {
		call := stacks.Call{Name: "read", FD: 5, Path: "/data/17.jpg", Mount: "/data", FS: "nfs"}
		e.Processes[len(e.Processes)-1].Threads[0].Call = &call
	}
	joinsThread := func(e *Sample) {
		helper := thread("upload@log.py run@threading.py")
		helper.ID = 2
		p := &e.Processes[0]
		p.Threads[0].Joins = helper.ID
		p.Threads[0].Call = &stacks.Call{Name: "futex", Private: true}
		p.Threads = append(p.Threads, helper)
	}
	for name, c := range map[string]struct {
		looks []Look
		want  string
	}{
		"one process": {
			mostly(job(inAugment)),
			`[] "" the extra time goes to augment (data.py) (75% of 16 stack samples)`,
		},
		"a slow rank": {
			mostly(job(inAllReduce, inAugment, inAllReduce)),
			`[1] "" the other ranks wait for rank 1; the extra time goes to augment (data.py) ` +
				`(75% of 16 stack samples)`,
		},
		"a loader's worker, beside an idle one and another child": {
			mostly(job(inAllReduce, awaitsLoader).withChild(1, "get@queues.py"+workerLoop).
				withChild(1, "serve@board.py").withChild(1, "read_image@data.py"+workerLoop).with(readsNFS)),
			`[1] "" the other ranks wait for rank 1; the extra time goes to read_image (data.py) > ` +
				`read on /data (nfs) in a DataLoader worker (75% of 16 stack samples)`,
		},
		"a thread": {
			mostly(job("join@threading.py main@train.py").with(joinsThread)),
			`[] "" the extra time goes to upload (log.py) in a thread or child process that the training waits for ` +
				`(75% of 16 stack samples)`,
		},
		"a library under the user's line": {
			mostly(job("flush@site-packages/wandb/run.py main@train.py")),
			`[] "" the extra time goes to main (train.py) > flush (run.py) (75% of 16 stack samples)`,
		},
		"all ranks": {
			mostly(job(inAugment, inAugment)),
			`[] "" the extra time goes to augment (data.py) on all ranks (75% of 16 stack samples)`,
		},
		"one rank after another": {
			[]Look{lookAt(job(inAugment, inAllReduce)), lookAt(job(inAllReduce, inAugment))},
			`[] "" the extra time goes to augment (data.py) on changing ranks (100% of 16 stack samples)`,
		},
		"a slow node": {
			[]Look{onNodes(job(inAllReduce, inAllReduce, inAugment, inAugment))},
			`[2 3] "gpu1" the other ranks wait for ranks 2-3 on gpu1; the extra time goes to augment (data.py) ` +
				`(100% of 16 stack samples)`,
		},
		"a rank that is slow at every line": {
			[]Look{
				lookAt(job(inAllReduce, "a@m.py")),
				lookAt(job(inAllReduce, "b@m.py")),
				lookAt(job(inAllReduce, "c@m.py")),
			},
			`[1] "" the other ranks wait for rank 1; no single line stands out; most time goes to a (m.py) ` +
				`(33% of 48 stack samples), and to b (m.py) (33% of 48 stack samples)`,
		},
		"the GPU": {
			mostly(job(inCUDA, inCUDA)),
			`[] "" the extra time goes to step (train.py) on all ranks (75% of 16 stack samples); ` +
				`that line waits for the GPU, so the slow work may have been queued earlier`,
		},
		"the network": {
			mostly(job(inAllReduce, inAllReduce)),
			`[] "" the extra time goes to main (train.py) > all_reduce on all ranks (75% of 16 stack samples); ` +
				`no rank is seen to be late, so the network or a GPU may be slow`,
		},
		"a rank out of sight": {
			[]Look{lookAt(job(inAllReduce, inAllReduce).with(func(e *Sample) { e.RanksOutOfSight = true }))},
			`[] "" all ranks that stepwatch can see are waiting, so the slow one may be another`,
		},
		"unreadable stacks": {
			[]Look{lookAt(job("", "")), {}},
			`[] "" the stacks that would show where the extra time goes cannot be read`,
		},
		"one unreadable rank among ranks that wait": {
			[]Look{lookAt(job(inAllReduce, ""))},
			`[] "" the stacks that would show where the extra time goes cannot be read`,
		},
	} {
		extra := profileOf(c.looks...).ExtraTime(0.75)
		if got := fmt.Sprintf("%v %q %s", extra.Ranks, extra.Node, extra.Summary); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, c.want)
		}
	}
}

func TestEvaluationsAndSavesAreKnownByTheirFrames(t *testing.T) {
	const library = "@site-packages/library/"
	for stack, want := range map[string]bool{
		"forward@model.py run_validation@train.py train@train.py":                       true,
		"forward@model.py test@train.py main@train.py":                                  true,
		"dump_weights@train.py":                                                         true,
		"estimate_loss@train.py":                                                        true,
		"write_ckpt@train.py train_one_epoch@train.py":                                  true,
		"save" + library + "serialization.py main@train.py":                             true,
		"evaluation_loop" + library + "trainer.py train" + library + "trainer.py":       true,
		"fetch@data.py run" + library + "evaluation_loop.py fit" + library + "train.py": true,

		inForward:                      false,
		"train_and_evaluate@train.py":  false,
		"retrieval_loss@model.py":      false,
		"evaluate_actions@ppo.py":      false,
		"checkpointed_forward@gpt.py":  false,
		"train@a.py evaluate@sweep.py": false,
		"forward@model.py checkpoint" + library + "checkpoint.py main@train.py": false,
		"_validate_inputs" + library + "checks.py main@train.py":                false,
		"_maybe_log_save_evaluate" + library + "trainer.py":                     false,
	} {
		// Only one rank evaluates, and the other waits.
		if got := profileOf(lookAt(job(stack, inAllReduce))).ShareOutsideTraining() == 1; got != want {
			t.Errorf("%s: evaluating or saving is %v", stack, got)
		}
	}
}
