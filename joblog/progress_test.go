package joblog

import (
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"stepwatch/internal/patternset"
)

func newReader(rules ...ProgressRule) *Reader {
	isKnownError := func(text string) bool { return strings.Contains(text, "quota") }
	return NewReader(Config{ProgressRules: rules, IsKnownError: isKnownError, MaxErrors: 16})
}

// readText returns the strongest sign of progress in a text.
func readText(r *Reader, text string) (strongest ProgressSign) {
	for raw := range strings.SplitSeq(strings.TrimSuffix(text, "\n"), "\n") {
		line := ParseLine(raw)
		if sign := r.ReadProgress(line, time.Time{}); sign.Strength >= strongest.Strength {
			strongest = sign
		}
		r.ReadErrors(line, r.counts.lines+1, time.Time{})
	}
	return strongest
}

// afterCounting prints a line with each of some numbers in place of "@", and returns what the last one shows.
func afterCounting(r *Reader, line string, numbers ...int) (sign ProgressSign) {
	for _, number := range numbers {
		sign = readText(r, strings.ReplaceAll(line, "@", strconv.Itoa(number)))
	}
	return sign
}

func TestLinesWithACounterThatRises(t *testing.T) {
	for line, want := range map[string]Strength{
		"step @, loss 3.15": Step,
		"step    @/32000 | loss 11.13 (+nanz)| lr 8.57e-07 | 343080 tok/s":     Step,
		"finished step: @, seconds: 5.4, TFLOP/s/device: 141.5, loss: 11.3":    Step,
		"Train: 0 [  @/6672 (  1%)]  Loss: 6.96 (6.96)  Time: 0.7s,  261.4/s":  Step,
		"01/02 10:00:00 - engine - INFO - Epoch(train) [1][ @/3104] loss: 0.5": Step,
		"Epoch @/100\n239/239 - 1s - 3ms/step - accuracy: 0.9 - loss: 0.01":    Step,
		"| iterations | @ |\n| fps | 100 |\n| value_loss | 0.5 |":              Step,
		"epoch: 1 step: @, loss is 2.29":                                       Step,
		`{"epoch": 1, "num_updates": "@", "loss": "4.5"}`:                      Step,
		"3epoch:train:1-@batch: iter_time=0.01, loss_ctc=45.2":                 Step,
		"[1,  @] loss: 2.1":                                         Step,
		"[@]\tvalidation_0-logloss:0.46":                            Step,
		"global_step=@ train/loss=nan":                              Step,
		"Iteration @, data_wait 0.01, ppl 31.5":                     Step,
		"[rank1]: 2026-01-02 10:00:00 batch_idx @ loss tensor(0.5)": Step,

		"I0102 10:00:00.1 7 writer.py:48] [@] steps_per_second=2.1, train_loss=3.0": Step,
		"gpu07:0 app.train:9 INFO [step=@/1000]\n    train/CrossEntropyLoss=3.1":    Step,
		"[attempt 1] step @, retries: 0, loss 3.15":                                 Step,

		"update @ | 1234 tokens/sec":                         Bar,
		"step:@ - a/min:1.0 - a/max:2.0 - b/min:3.0 - c:4.0": Bar,
		"INFO [@] steps_per_sec=0.5":                         Bar,
		"eval step @, loss 3.15":                             OtherCounter,

		"Retrying @/10 in 5 seconds":                          Text,
		"retry @: step 40, loss 3.15":                         Text,
		"step 40, loss 3.15, attempt @/10":                    Text,
		"Waiting for workers, iteration @, last loss 3.15":    Text,
		"keep-alive step @, 12.5 it/s":                        Text,
		"heartbeat @: epoch 3 step 40 loss 3.15":              Text,
		"iteration @: still waiting, 3.0 requests/s":          Text,
		"attempt @: step @, loss 3.15":                        Text,
		"batch @ failed to load, retrying (last loss 0.5)":    Text,
		"step @, 0.0 tokens/s":                                Text,
		"ping round @: 0.0% packet loss":                      Text,
		"batch @ of the download, 5.2 MB/s":                   Text,
		"Step @/12 : RUN make":                                Text,
		"2026-01-02 10:00:@,123 last step 40, last loss 3.15": Text,
		"[10:00:@] loss 3.15":                                 Text,
	} {
		got := afterCounting(newReader(), line, 11, 12, 13)
		if got.Strength != want || want > Text && got.Step != 13 {
			t.Errorf("%q gives %v, want the strength %v", line, got, want)
		}
	}
}

func TestWhenALineOfAnUnknownTrainerCounts(t *testing.T) {
	const line = "step @, loss 3.15"
	for name, c := range map[string]struct {
		numbers []int
		want    Strength
	}{
		"once":         {[]int{40}, Text},
		"a repeat":     {[]int{39, 40, 40}, Text},
		"a countdown":  {[]int{3, 2, 1}, Text},
		"a new epoch":  {[]int{39, 40, 0}, Step},
		"a large leap": {[]int{0, 1000}, Step},
	} {
		if got := afterCounting(newReader(), line, c.numbers...); got.Strength != c.want {
			t.Errorf("%s gives %v, want the strength %v", name, got, c.want)
		}
	}
}

func TestStepNumbersAreAllOfOneKind(t *testing.T) {
	r := newReader()
	if got := afterCounting(r, "{'loss': 2.3, 'epoch': 0.@}", 1, 2, 3); got != (ProgressSign{Step, 3}) {
		t.Errorf("the third line with a part of an epoch gives %v", got)
	}
	if got := afterCounting(r, "epoch 1, step @,000, loss 2.3", 1, 2); got != (ProgressSign{Step, 2000}) {
		t.Errorf("a line with two counters gives %v", got)
	}
	if got := afterCounting(r, "epoch @ done, loss 2.3", 1, 2); got.Strength != OtherCounter {
		t.Errorf("an epoch after steps gives %v", got)
	}
	if _, known := r.Origin(); known {
		t.Error("an unknown trainer's steps are taken to count from the start of the training")
	}
}

func TestUsersProgressRules(t *testing.T) {
	r := newReader(
		ProgressRule{regexp.MustCompile(`^monitor`), Nothing},
		ProgressRule{regexp.MustCompile(`^shard (\d+)`), OtherCounter},
		ProgressRule{regexp.MustCompile(`^round (\d+)$`), Step},
	)
	for line, want := range map[string]ProgressSign{
		"monitor: step @, loss 3.15":    {},
		"[rank0]: shard @":              {OtherCounter, 2},
		"2026-01-02 10:00:00 - round @": {Step, 2},
	} {
		if got := afterCounting(r, line, 1, 2); got != want {
			t.Errorf("%q gives %v, want %v", line, got, want)
		}
	}
}

func TestEveryBuiltInExpressionHasALiteral(t *testing.T) {
	for _, set := range []*patternset.Set{formatSet, markerSet, wrapperExceptions, vagueNCCLErrors, harmlessMessages} {
		if slow := set.WithoutLiteral(); len(slow) > 0 {
			t.Errorf("these would be run on every line: %q", slow)
		}
	}
}

func TestTheLastStepIsNotThatOfAnotherBar(t *testing.T) {
	r := newReader()
	afterCounting(r, "step @, loss 3.15", 39, 40)
	afterCounting(r, "Saving: 50%|#| @/3 [00:01<00:09]", 1, 2, 3)
	if step, _ := r.LastStep(); step != 40 {
		t.Errorf("the last step is %d", step)
	}
}

// A job that prints seldom must not be taken to have stopped when it has been silent for --busy-timeout.
func TestLinesThatComeSeldomAreLikeABar(t *testing.T) {
	for name, c := range map[string]struct {
		minutes []time.Duration
		want    Strength
	}{
		"an epoch of three hours":      {[]time.Duration{180, 360}, Bar},
		"a buffer that takes as long":  {[]time.Duration{180, 180, 180, 360, 360}, Bar},
		"a slow start and quick steps": {[]time.Duration{180, 181}, Step},
		"a buffer that fills quickly":  {[]time.Duration{9, 9}, Step},
	} {
		r := newReader()
		var got ProgressSign
		for step, minutes := range c.minutes {
			line := ParseLine("loss 3.15 at step " + strconv.Itoa(step))
			got = r.ReadProgress(line, time.Time{}.Add(minutes*time.Minute))
		}
		if got.Strength != c.want {
			t.Errorf("%s gives %v, want the strength %v", name, got, c.want)
		}
	}
}
