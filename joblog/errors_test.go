package joblog

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"
)

const (
	uncaught = `Traceback (most recent call last):
  File "/job/train.py", line 20, in <module>
    main()
  File "/job/data.py", line 14, in load
    raise ValueError("over quota: " + name)
  File "/venv/site-packages/numpy/io.py", line 3, in read
    except KeyError:
`
	caught = `Traceback (most recent call last):
  File "/job/data.py", line 14, in load
    read()
`
	handling = "\nDuring handling of the above exception, another exception occurred:\n\n"
)

func prefixed(prefix, text string) string {
	return prefix + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", "\n"+prefix) + "\n"
}

func describe(errors []Error) string {
	var texts []string
	for _, e := range errors {
		text := fmt.Sprintf("%s %d %s", e.Kind, e.Rank, e.Text)
		if e.Location != "" {
			text += " @" + e.Location
		}
		texts = append(texts, text)
	}
	return strings.Join(texts, " | ")
}

func TestErrors(t *testing.T) {
	for _, c := range []struct{ name, text, want string }{
		{"an uncaught exception", uncaught + "ValueError: bad", "uncaught -1 ValueError: bad @load (data.py:14)"},
		{"a caught one", caught + "ValueError: bad", "exception -1 ValueError: bad @load (data.py:14)"},
		{"a class of one word", uncaught + "Diverged: nan", "uncaught -1 Diverged: nan @load (data.py:14)"},
		{
			"another process in the middle", uncaught + "Epoch: 3\n  File \"b.py\", line 1, in f\nKeyError: 1",
			"uncaught -1 KeyError: 1 @f (b.py:1)",
		},
		{"a message on the next line", "OSError: bad:\n\tno key\nmore", "exception -1 OSError: bad: no key"},
		{
			"a traceback in JSON",
			`{"error": "Traceback (most recent call last):\n  File \"b.py\", line 1, in f\nOSError: 5"}`,
			"exception -1 OSError: 5 @f (b.py:1)",
		},
		{"an optional import", uncaught + "ImportError: a", "exception -1 ImportError: a @load (data.py:14)"},
		{"a logged one", "ERROR:root:no\n" + uncaught + "OSError: a", "exception -1 OSError: a @load (data.py:14)"},
		{"a class with any name", uncaught + "queue.Empty", "uncaught -1 queue.Empty @load (data.py:14)"},
		{"torchrun's role", prefixed("[rank2]:", caught+"KeyError: 1"), "exception 2 KeyError: 1 @load (data.py:14)"},
		{"PyTorch's hook", prefixed("[rank2]: ", caught+"KeyError: 1"), "fatal 2 KeyError: 1 @load (data.py:14)"},
		{
			"a prefix that is not known", prefixed("<<job>> ", uncaught+"KeyError: 1"),
			"uncaught -1 KeyError: 1 @load (data.py:14)",
		},
		{
			"two ranks at once",
			"0: " + strings.ReplaceAll(uncaught, "\n", "\n1: text\n0: ") + "KeyError: 1\n1: OSError: 2",
			"uncaught 0 KeyError: 1 @load (data.py:14) | exception 1 OSError: 2",
		},
		{
			"a chain",
			caught + "KeyError: 1\n" + handling + caught + "OSError: quota\n" + handling + uncaught + "TypeError",
			"uncaught -1 TypeError; caused by OSError: quota @load (data.py:14)",
		},
		{
			"a loader's worker",
			uncaught + "KeyError: Caught KeyError in DataLoader worker process 0.\n" +
				"Original " + caught + "KeyError: 'x'",
			"uncaught -1 KeyError: 'x' @load (data.py:14)",
		},
		{
			"a spawned process",
			uncaught + "torch.multiprocessing.spawn.ProcessRaisedException: \n\n" +
				"-- Process 3 terminated with the following error:\n" + caught + "KeyError: 'x'",
			"uncaught 3 KeyError: 'x' @load (data.py:14)",
		},
		{
			"NCCL's last error",
			"DistBackendError: NCCL error\nncclSystemError: System call\nLast error:\nsocket refused",
			"exception -1 DistBackendError: NCCL error ncclSystemError: System call socket refused",
		},
		{
			"an abort",
			"[default3]:terminate called after throwing an instance of 'c10::Error'\n" +
				"[default3]:  what():  bad",
			"fatal 3 bad",
		},
		{
			"an abort with no reason", "terminate called without an active exception",
			"exit -1 terminate called without an active exception",
		},
		{
			"the watchdog's own rank", "  what():  Process group watchdog: [Rank 3] Watchdog caught",
			"fatal 3 Process group watchdog: [Rank 3] Watchdog caught",
		},
		{"a rank within a group", "what():  [PG ID 2 Rank 1] [Rank 1] bad", "fatal -1 [PG ID 2 Rank 1] [Rank 1] bad"},
		{
			"a fault behind a bar", " 41%|██  | 366/903 [5:15<6:53, 46.16s/it]Memory access fault by GPU node-2",
			"fatal -1 Memory access fault by GPU node-2",
		},
		{
			"faulthandler",
			"Fatal Python error: Segmentation fault\n\nCurrent thread 0x1 (most recent call first):\n" +
				"  File \"/usr/lib/python3.12/ctypes.py\", line 1 in at\n  File \"/job/a.py\", line 7 in peek",
			"fatal -1 Fatal Python error: Segmentation fault @peek (a.py:7)",
		},
		{
			"torchrun's table",
			"[0]:\n  rank      : 9 (local_rank: 1)\n  exitcode  : 1 (pid: 7)\n  traceback : " + caught[:35] +
				prefixed("  ", caught[35:]+"KeyError: 1"),
			"exit 9 exitcode  : 1 (pid: 7) | fatal 9 KeyError: 1 @load (data.py:14)",
		},
		{
			"the global rank of a local one", "[default1]:[rank9]: starting\n[default1]:  what():  bad",
			"fatal 9 bad",
		},
		{"a task that is a launcher", "1: [rank8]: a\n1: [rank9]: b\n1:   what():  bad", "fatal -1 bad"},
		{
			"one that turns out to be", "0:   what():  bad\n0: failed (exitcode: -6) local_rank: 1 (pid: 7)",
			"fatal -1 bad | exit -1 failed (exitcode: -6) local_rank: 1 (pid: 7)",
		},
		{
			"the warning that explains an error of NCCL",
			"a:1:2 [0] a.cc:1 NCCL WARN over quota\nRuntimeError: NCCL error: unhandled system error",
			"exception -1 RuntimeError: NCCL error: unhandled system error; caused by NCCL WARN over quota",
		},
		{
			"code that has lost its indentation", "File \"b.py\", line 1, in f\nbaton.wait()\nKeyError: 1",
			"exception -1 KeyError: 1 @f (b.py:1)",
		},
		{"a logged exception", "ERROR [rank=6] Uncaught OSError: 5", "exception 6 OSError: 5"},
		{"a line that a rule knows", "write: quota exceeded", "known-line -1 write: quota exceeded"},
		{
			"a thread", "Exception in thread writer:\n" + caught + "KeyError: 1",
			"background -1 Exception in thread writer: | background -1 KeyError: 1 @load (data.py:14)",
		},
		{"repeats", "OSError: 1\nOSError: 2\nOSError: 3", "exception -1 OSError: 1"},

		{
			"an exception with happy words",
			"OSError: training finished early", "exception -1 OSError: training finished early",
		},

		{"a fault in a warning", "WARNING: Check failed: retrying", ""},
		{"a logger's warning", "WARNING:root:OSError: quota", ""},
		{"a warning with its traceback", "WARNING:root:cannot load\n" + caught + "OSError: quota", ""},
		{"a traceback at the warning level", prefixed("W0102 10:00:00.1 7 a.py:1] ", uncaught+"OSError: 1"), ""},
		{"NCCL's warning", "gpu07:1:2 [0] init.cc:1 NCCL WARN quota", ""},
		{"Python's warning", "/job/a.py:3: UserWarning: ImportError: no apex", ""},
		{"a retry", "got OSError: quota; retrying in 5 s", ""},
		{"a destructor", "Exception ignored in: <function __del__>\n" + caught + "KeyError: 1", ""},
		{
			"an uncaught exception after a warning", "WARNING:root:slow\n" + uncaught + "KeyError: 1",
			"exception -1 KeyError: 1 @load (data.py:14)",
		},
	} {
		r := newReader()
		readText(r, c.text)
		if got := describe(r.Errors()); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
	}
}

func steps(format string, count int) (text string) {
	for step := range count {
		text += fmt.Sprintf(format+"step %d, loss 1.0\n", step)
	}
	return text
}

func TestWhichErrorsAJobHasOutlived(t *testing.T) {
	const exit = "srun: error: gpu07: task 0: Exited with exit code 1\n"
	for _, c := range []struct {
		name string
		text string
		want bool
	}{
		{"steps after a caught exception", caught + "KeyError: 1\n" + steps("", 9), true},
		{"buffered steps after an uncaught one", uncaught + "KeyError: 1\n" + steps("", 99), false},
		{"more steps than a buffer holds", uncaught + "KeyError: 1\n" + steps("", 9999), true},
		{"a logger's steps, which are not buffered", uncaught + "KeyError: 1\n" + steps("INFO ", 9), true},
		{"a new attempt", uncaught + "KeyError: 1\n" + exit + steps("", 9), true},
		{
			"the buffer of a victim, after the report of the first exit",
			uncaught + "KeyError: 1\n" + exit + uncaught + "OSError: peer\n" + steps("", 9), false,
		},
		{"buffered steps between a logged error and the exit", caught + "KeyError: 1\n" + steps("", 9) + exit, false},
		{"much other output", caught + "KeyError: 1\n" + strings.Repeat("more output\n", 99), true},
		{"the same before an exit", caught + "KeyError: 1\n" + strings.Repeat("more output\n", 99) + exit, false},
		{"the end of the training", caught + "KeyError: 1\nTraining complete.\n", true},
		{"a script that says so anyway", uncaught + "KeyError: 1\nTraining complete.\n", false},
		{"a long message", caught + "KeyError: 1\n" + strings.Repeat("    a buffer\n", 99), false},
	} {
		r := newReader()
		readText(r, c.text)
		if _, outlived := r.SplitErrors(); strings.Contains(describe(outlived), "KeyError") != c.want {
			t.Errorf("%s: the job has outlived %q", c.name, describe(outlived))
		}
	}
}

func TestTheFirstAndTheLastErrorsAreKept(t *testing.T) {
	r := newReader()
	for rank := range 1000 {
		readText(r, fmt.Sprintf("[rank%d]: KeyError: 1", rank))
	}
	kept := r.Errors()
	if len(kept) > 32 || kept[0].Rank != 0 || kept[len(kept)-1].Rank != 999 {
		t.Errorf("kept %s", describe(kept))
	}
}

func FuzzReader(f *testing.F) {
	f.Add(prefixed("0: [default1]:[rank2]: ", uncaught+"KeyError: 1\n"+handling+caught+"OSError: quota"))
	f.Add("(Worker pid=1) 01-02 10:00:00 INFO a - Epoch 1 [ 2/3] loss 1e-4, 5.0 it/s\n 1%|#| 3/9 [00:01<00:09]x")
	f.Add("  rank      : 9 (local_rank: 1)\n  exitcode  : 1 (pid: 7)\n-- Process 3 terminated with the following error")
	f.Fuzz(func(t *testing.T, text string) {
		r := newReader()
		readText(r, text)
		last, outlived := r.SplitErrors()
		for _, e := range append(last, outlived...) {
			if e.Rank < noRank || e.Kind == harmless || !utf8.ValidString(e.Text) || len(e.Text) > 4*maxErrorLength {
				t.Errorf("got %+v", e)
			}
		}
	})
}
