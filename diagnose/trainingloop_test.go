package diagnose

import (
	"slices"
	"strings"
	"testing"

	"stepwatch/probes/stacks"
)

// Each line of this script that ends in a comment is tried as the place of a thread.
const scriptWithLoops = `
def update(batch):
    model(batch).backward()

def main():
    for shard in shards:
        download(shard)  # starting
    for step in preprocessing_steps:
        step(data)  # starting
    while not server.is_up():
        time.sleep(1)  # starting
    for seed in range(3):
        model = build(seed)  # starting
        for batch in loader:  # training
            batch = move(
                batch,
            )  # training

# A comment at the margin does not end the block.
            model(batch).backward()
            if is_due():
                for example in validation:
                    score(example)  # training
    for batch in loader:
        log(batch)  # training
        update(batch)
    for epoch in range(10):
        shuffle()  # training
        def callback():
            wait()  # starting
    while self.global_step < limit:
        work()  # training
    while True:
        state = p_train_step(state, next(batches))  # training
    upload()  # starting
`

func TestTrainingLoopIsFoundInTheSource(t *testing.T) {
	for _, lineEnd := range []string{"", "\r"} {
		lines := strings.Split(strings.ReplaceAll(scriptWithLoops, "\n", lineEnd+"\n"), "\n")
		for i, line := range lines {
			_, want, isTried := strings.Cut(strings.TrimSpace(line), "  # ")
			at := thread("main@train.py")
			at.Frames[0].Line = i + 1
			got := IsInTrainingLoop(at.Frames[0], func(string) []string { return lines })
			if isTried && got != (want == "training") {
				t.Errorf("%q is in a training loop: %v", line, got)
			}
		}
	}
}

func TestTrainingLoopIsFoundWithoutTheSource(t *testing.T) {
	isInLoop := func(at stacks.Thread) bool {
		return IsInTrainingLoop(at.Frames[0], func(string) []string { return nil })
	}
	inLoop := []stacks.Thread{
		thread("backward@torch/_tensor.py"),
		thread("train_one_epoch@engine.py"),
		thread("advance@lightning/pytorch/loops/training_epoch_loop.py"),
	}
	for _, at := range inLoop {
		if !isInLoop(at) {
			t.Errorf("%v is not taken for a training loop", at.Frames)
		}
	}
	starting := []stacks.Thread{thread("train@train.py"), thread("from_pretrained@transformers/modeling_utils.py")}
	if index := slices.IndexFunc(starting, isInLoop); index >= 0 {
		t.Errorf("%v is taken for a training loop", starting[index].Frames)
	}
}
