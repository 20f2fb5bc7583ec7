package e2e

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
)

func TestCheckpointsRenewTheBudget(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, script string
		attempts     int
		reason       string
	}{
		{"a new one each time, with no steps", `touch ckpt.$STEPWATCH_ATTEMPT`, 4, ""},
		{"a new one each time, at the same count", `stepwatch beat; touch ckpt.$STEPWATCH_ATTEMPT`, 4, ""},
		{"one that is rewritten at each start", `echo >ckpt.last`, 2, "only rewrites its checkpoint"},
		{"new ones from a script that does not resume", `stepwatch beat --step 1; stepwatch beat --step 9; touch ckpt.$STEPWATCH_ATTEMPT`, 2, "the same failure after step 9"},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := quickTest(t)
			j := h.run(min(len(c.reason), 1), "--max-restarts", "1", "--checkpoint", "ckpt.*", "sh", "-c", c.script+"; [ $STEPWATCH_ATTEMPT = 4 ]")
			matches(t, j.stderr.String(), c.reason)
			equal(t, "the attempts", len(h.latestRun().Attempts), c.attempts)
		})
	}
}

// SGD keeps no count, so every attempt fails at its "step 5". Only the checkpoints show that it moves on.
func TestTheHookSeesCheckpoints(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.run(0, "--max-restarts", "1", "python", "-c", `
import os, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
epoch = torch.load("last.pt", weights_only=True) if os.path.exists("last.pt") else 0
for _ in range(5): optimizer.step()
torch.save(epoch + 1, "last.pt")
assert epoch == 2`)
	h.wantRunSummary("3 attempts; crash [0] restart; crash [0] restart")
}

func TestScriptThatDoesNotResume(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		script string
		warned bool
	}{
		"beats":             {`import stepwatch; [stepwatch.beat(step) for step in range(50)]`, true},
		"lines":             {`[print(f"iter {step}: loss 1") for step in range(50)]`, true},
		"one that does":     {`import stepwatch; [stepwatch.beat(step) for step in range(40 * (attempt - 1), 50)]`, false},
		"unnumbered beats":  {`import stepwatch; [stepwatch.beat() for step in range(50)]`, false},
		"steps of an epoch": {`[print(f"ep 2 train, step {step},") for step in range(50)]`, false},
	} {
		t.Run(name, func(t *testing.T) {
			j := quickTest(t).run(0, "python", "-c", "import os; attempt = int(os.environ['STEPWATCH_ATTEMPT']); "+c.script+"; exit(attempt != 2)")
			equal(t, "the warning", strings.Contains(j.stderr.String(), "attempt 2 has started again from step 0, after step 49"), c.warned)
		})
	}
}

func TestWhichErrorsAreRetried(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { taken.Close() })
	for name, c := range map[string]struct{ script, want, shown string }{
		"a port in use": {
			fmt.Sprintf(`import socket; socket.socket().bind(("127.0.0.1", %d))`, taken.Addr().(*net.TCPAddr).Port),
			"3 attempts; crash [] restart; crash [] restart; crash [] stop", "Address already in use",
		},
		"memory, once":     {`raise RuntimeError("CUDA out of memory")`, "2 attempts; oom [] restart; oom [] stop", "oom again"},
		"a typo":           {`modell`, "1 attempts", ""},
		"a typo, later on": {`import stepwatch; stepwatch.beat(9); modell`, "1 attempts; crash [0] stop", "rank 0 failed with NameError"},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			matches(t, h.run(1, splitArgs("--max-restarts 2 --backoff 0", "python", "-c", c.script)...).stderr.String(), c.shown)
			h.wantRunSummary(c.want)
		})
	}
}

func TestBudgetSurvivesARequeue(t *testing.T) {
	h := slowTest(t)
	// The second start is pre-empted. Each fails at an earlier step, so none is progress.
	h.write("train.sh", `echo >>starts; n=$(wc -l <starts); stepwatch beat --step $((100 - n)); [ $n = 2 ] && scontrol requeue $SLURM_JOB_ID && sleep 600; exit 3`)
	h.runInSlurm(1, `sbatch --output log --wrap 'exec stepwatch --max-restarts 2 --backoff 0 sh train.sh'; drained`).wantExit(0)
	equal(t, "the starts", len(h.read("starts")), 4)
	matches(t, h.read("log"), `(?s)restart 2 of 2.*no new progress after restart 2 of 2`)
}

func TestCheckpointIsNotCutOff(t *testing.T) {
	t.Parallel()
	const prelude = `
import os, signal, sys, time, stepwatch
def save(*_):
    with open(sys.argv[1], "wb", buffering=0) as file:
        print("saving", flush=True)
        for _ in range(40): file.write(b"x"); time.sleep(0.1)
    os.rename(sys.argv[1], "whole")
if os.environ["STEPWATCH_ATTEMPT"] == "2": exit()
stepwatch.beat()
`
	whole := func(h *home) { equal(h.t, "the checkpoint's size", len(h.read("whole")), 40) }
	t.Run("by a restart", func(t *testing.T) {
		h := quickTest(t)
		j := h.start("--checkpoint", "state/*", "python", "-c", prelude+"os.mkdir('state'); save(); time.sleep(600)", "state/12")
		j.awaitOutput("saving")
		h.run(0, "restart")
		matches(t, j.wantExit(0).stderr.String(), `waiting for the job to finish writing \S+/state/12`)
		whole(h)
	})
	t.Run("by the KILL after our TERM", func(t *testing.T) {
		h := quickTest(t)
		h.run(0, splitArgs(shortTimeoutFlags+" --kill-after 2", "python", "-c", prelude+"signal.signal(15, save); time.sleep(600)", "model.pt.tmp")...)
		whole(h)
	})
	t.Run("as a leftover", func(t *testing.T) {
		h := quickTest(t)
		h.run(0, "python", "-c", prelude+"os.fork() or save(); [time.sleep(0.01) for _ in iter(lambda: os.path.exists(sys.argv[1]) or os.path.exists('whole'), True)]", "a.ckpt")
		whole(h)
	})
	t.Run("unless it never ends", func(t *testing.T) {
		h := quickTest(t)
		j := h.start("--save-timeout", "1", "python", "-c", strings.Replace(prelude, "range(40)", "range(9999)", 1)+"save()", "a.ckpt")
		j.awaitOutput("saving")
		h.run(0, "restart")
		j.wantExit(0)
	})
}

func TestOnlyOwnedSharedMemoryIsRemoved(t *testing.T) {
	h := quickTest(t)
	tag := rand.Text()
	stays := map[string]bool{"nccl-own": false, "nccl-older": true, "nccl-foreign": true, "nccl-shared": true, "dataset": true}
	t.Cleanup(func() {
		for name := range stays {
			_ = os.Remove("/dev/shm/" + name + tag)
		}
	})
	script := h.write("map.py", `
import mmap, os, sys, time
files = [open(f"/dev/shm/{name}`+tag+`", "a+b", buffering=0) for name in sys.argv[2:]]
maps = [(file.write(b"x"), mmap.mmap(file.fileno(), 1)) for file in files]
print("mapped", flush=True)
if os.environ.get("STEPWATCH_ATTEMPT") != "2": time.sleep(int(sys.argv[1]))`)
	h.command("python", script, "0", "nccl-older").start().wantExit(0)
	j := h.start("sh", "-c", "[ $STEPWATCH_ATTEMPT = 2 ] || python map.py 600 nccl-own nccl-older nccl-shared dataset")
	j.awaitOutput("mapped")
	h.command("python", script, "0", "nccl-foreign").start().wantExit(0)
	h.command("python", script, "600", "nccl-shared").start().awaitOutput("mapped")
	h.run(0, "restart")
	j.wantExit(0)
	for name, want := range stays {
		_, err := os.Stat("/dev/shm/" + name + tag)
		equal(t, "whether "+name+" is left", err == nil, want)
	}
}

func TestOnIncident(t *testing.T) {
	t.Parallel()
	const job = `import os, stepwatch; stepwatch.beat(); print("attempt", os.environ["STEPWATCH_ATTEMPT"], flush=True); assert os.environ["STEPWATCH_ATTEMPT"] == "2", "<!channel> $(touch pwned)"`
	t.Run("posts to a chat", func(t *testing.T) {
		posts := make(chan string, 1)
		chat := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			var message struct{ Text string }
			_ = json.NewDecoder(r.Body).Decode(&message)
			posts <- message.Text
		}))
		defer chat.Close()
		h := quickTest(t).withEnv("WEBHOOK_URL=" + chat.URL)
		h.run(0, "--on-incident", "python "+example("notify.py"), "python", "-c", job)
		equal(t, "the number of posts", len(posts), 1)
		close(posts)
		matches(t, <-posts, `rank 0 failed with AssertionError: &lt;!channel&gt; \$\(touch pwned\)\nrestart: restart 1 of 3`)
		h.shell(0, "! ls pwned")
	})
	t.Run("does not delay the restart", func(t *testing.T) {
		j := quickTest(t).start("--probe-timeout", "0", "--on-incident", "sleep 600", "python", "-c", job)
		j.awaitOutput("attempt 2")
		eventually(t, "the end", func() bool { _ = j.Process.Signal(syscall.SIGTERM); return j.hasEnded() })
	})
	t.Run("may fail", func(t *testing.T) {
		j := quickTest(t).run(0, "--on-incident", "echo no network >&2; exit 7", "python", "-c", job)
		matches(t, j.stderr.String(), `the --on-incident command ended with exit status 7: no network`)
	})
}
