package joblog

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// readLosses gives a reader one step each second. <N> is the step, and <V> is the value from step 11 on.
func readLosses(format, value string, steps int) (NaNSeries, time.Time) {
	start := time.Unix(1000, 0)
	reader := NewReader(Config{IsKnownError: func(string) bool { return false }, MaxErrors: 1, Started: start})
	for step := 1; step <= steps; step++ {
		shown := "2.5"
		if step > 10 {
			shown = value
		}
		text := strings.NewReplacer("<N>", fmt.Sprint(step), "<V>", shown).Replace(format)
		for line := range strings.SplitSeq(text, "\n") {
			reader.ReadProgress(ParseLine(line), start.Add(time.Duration(step)*time.Second))
		}
	}
	series, _ := reader.NaNLoss()
	return series, start
}

func TestLossThatStaysNaN(t *testing.T) {
	for _, format := range []string{
		"iter <N>: loss <V>, time 120.5ms, mfu 31.2%",
		"[rank0]: step: <N>  loss: <V>  grad_norm: 1.0  memory: 3.1GiB",
		" iteration <N>/ 1000 | lm loss: <V> | loss scale: 1.0 | number of nan iterations: 0 |",
		"ep 1 train, step <N>, ce <V>, fer 0.9, num_seqs 20",
		`{"step": <N>, "val_loss": 0.3, "train/loss": <V>}`,
		"Epoch 3:  45%|####      | <N>/100 [00:12<00:15, 3.6it/s, v_num=0, train_loss_step=<V>]",
		"step <N> best loss 0.2, Loss: tensor(<V>, device='cuda:0')",
		"step <N> ce=<V>",
		"{'step': <N>, 'loss': np.float32(<V>)}",
		"{'step': <N>, 'loss': Array(<V>, dtype=float32)}",
		"step <N> train_loss_epoch=1.5 aux_loss=0.1 train_loss_step=<V>",
		"step <N> loss <V>\nBest model has loss 1.5",
		"step <N> d_loss 0.7\nstep <N> g_loss <V>",
	} {
		for _, value := range []string{"nan", "NaN", "-nan", "inf", "Infinity"} {
			series, start := readLosses(format, value, 25)
			hasWrongStep := series.Step != nil && *series.Step != 11
			if !series.Persists || series.LastFinite.Sub(start) != 10*time.Second || hasWrongStep {
				t.Errorf("%s with %s gives %+v", format, value, series)
			}
		}
		if series, _ := readLosses(format, "nan", 15); series.Persists {
			t.Errorf("%s: five steps count as staying NaN", format)
		}
	}
	const transformers = "{'loss': '0', 'grad_norm': '<V>', 'learning_rate': '0.0001', 'epoch': '0.<N>'}"
	if series, _ := readLosses(transformers, "nan", 25); !series.Persists {
		t.Errorf("a loss of 0 beside a gradient that is NaN gives %+v", series)
	}
}

func TestNaNThatIsNotTheTrainingLoss(t *testing.T) {
	for _, format := range []string{
		"step <N> loss 0.4 val_loss <V>",
		"step <N> validation loss: <V>",
		"step <N> best_loss <V> loss 0.4",
		"step <N> loss 0.4 aux_loss <V> grad_norm <V>",
		"step <N> loss_scale <V>",
		"<N>/100 - 5ms/step - aux_loss: <V> - loss: 2.3",
		"Test: [<N>/48]  Time: 0.3 (0.3)  Loss: <V> (nan)",
		"ep 1 devtrain eval, step <N>, ce <V>, fer 0.9",
		"step <N> loss <V> count: 0, max_loss=inf, vloss nan",
		"step <N> loss information follows; loss nanoseconds 3",
		strings.Repeat("step 11 loss <V>\n", 16), // Sixteen ranks print one step.
	} {
		if series, _ := readLosses("step <N> lr 0.1\n"+format, "nan", 12); series.Persists {
			t.Errorf("%s gives %+v", format, series)
		}
		if series, _ := readLosses(format, "nan", 30); series.Persists {
			t.Errorf("%s gives %+v", format, series)
		}
	}
}
