package e2e

import (
	"testing"
)

// These tests have jobs that tell of their steps and errors only by what they print.

const printSteps = `for step in 1 2 3; do echo "step $step, loss 3.1$step"; done; `

func TestPrintedErrorsDecideTheRestart(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		script  string
		summary string
		message string
	}{
		"a crash after the steps of an unknown trainer": {
			printSteps + `echo 'job/0 [default2]:[rank2]: RuntimeError: found NaN'`,
			"2 attempts; crash [2] restart", `after step 3.*\n.*rank 2 failed with RuntimeError: found NaN`,
		},
		"a hardware error in an abort": {
			printSteps + `echo '[default3]:  what():  CUDA error: uncorrectable ECC error encountered'`,
			"2 attempts; gpu-fault [3] restart", `local rank 3 failed`,
		},
		"a watchdog's timeout": {
			printSteps + `for rank in 0 2; do echo "[rank$rank]:[E102 10:00:00.1 a.cpp:1] Watchdog caught collective ` +
				`operation timeout: WorkNCCL(SeqNum=7, OpType=SCATTER, NumelIn=1)"; done`,
			"2 attempts; rank-stuck [1] restart", `ranks 0,2 timed out in scatter #7; rank 1 did not`,
		},
		"an import that has failed before the steps": {
			`echo 'ModuleNotFoundError: apex'; ` + printSteps + `echo 'step 4, loss 3.0'`,
			"2 attempts; crash [] restart", `crash: the job ended with exit code 1\n`,
		},
		"a rate limit at the start": {
			`echo '[2026-01-02 10:00:00] CRITICAL [app:1] Uncaught HTTPError: 429 Client Error: Too Many Requests'`,
			"2 attempts; crash [] restart", `429 Client Error`,
		},
		"a quota after steps": {
			printSteps + `echo 'fwrite: Disk quota exceeded'`,
			"1 attempts; crash [] stop", `stop: the disk quota is exceeded`,
		},
		"a quota, and then the steps that a buffer had held": {
			`echo 'fwrite: Disk quota exceeded' >&2; ` + printSteps + `echo 'step 4, loss 3.0'`,
			"1 attempts; crash [] stop", `stop: the disk quota is exceeded`,
		},
		"too little shared memory at the start": {
			`echo 'DistBackendError: NCCL error'; echo 'Error while creating shared memory segment /dev/shm/nccl-a'`,
			"1 attempts; crash [] stop", `stop: /dev/shm is too small`,
		},
		"a warning before a typo": {
			`echo 'a:1:1 [0] a.cc:1 NCCL WARN bind failed: Address already in use'; echo 'FileNotFoundError: a.yaml'`,
			"1 attempts", `^$`,
		},
		"retries before a typo": {
			`for try in 1 2 3; do echo "retry $try: step $try, loss 3.1"; done; echo 'KeyError: 1'`, "1 attempts", `^$`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			code := 1
			if c.summary[0] == '2' {
				code = 0
			}
			script := `[ $STEPWATCH_ATTEMPT = 1 ] || exit 0; ` + c.script + `; exit 1`
			j := h.run(code, "--backoff", "0", "sh", "-c", script)
			h.wantRunSummary(c.summary)
			matches(t, j.stderr.String(), c.message)
		})
	}
}

// The hook reports only the last exception of a chain, which here does not tell that the server has failed.
func TestTheCauseOfAnExceptionDecidesTheRestart(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", `
import http.server, os, stepwatch, threading, urllib.request
class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self): self.send_error(503 if os.environ["STEPWATCH_ATTEMPT"] == "1" else 404)
    def log_message(self, *args): pass
server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
with stepwatch.phase("download"):
    try: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}")
    except OSError as error: raise RuntimeError("cannot load the model") from error
`)
	j := h.run(1, "--backoff", "0", "python3", "job.py")
	h.wantRunSummary("2 attempts; crash [0] restart; crash [0] stop")
	matches(t, j.stderr.String(), `cannot load the model; caused by urllib.error.HTTPError: HTTP Error 503`)
}

func TestKeepAlivesDoNotHideAHang(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", `
import itertools, threading, time
def keep_alive():
    for count in itertools.count():
        print(f"keep-alive step {count}, loss 3.15", flush=True)
        time.sleep(0.2)
for step in range(3): print(f"step {step}, loss 3.15", flush=True)
threading.Thread(target=keep_alive, daemon=True).start()
time.sleep(9999)
`)
	j := h.run(124, splitArgs("--timeout 2 --startup-timeout 0 --max-restarts 0 python3 job.py")...)
	matches(t, j.stderr.String(), `no progress for \S+ after step 2`)
}

func TestUsersRules(t *testing.T) {
	h := quickTest(t)
	h.write("site.rules", "\ufeff# Ours.\r\nerror stop licence .* expired\r\nprogress step ^lap (\\d+)\r\n")
	const script = `echo '[rank0]: lap 7'; echo 'the licence has expired' | tee job.log; exit 3`
	j := h.run(3, "--rules", "site.rules", "sh", "-c", script)
	matches(t, j.stderr.String(), `after step 7`, `stop: the rule at site.rules:2 forbids a restart`)
	matches(t, h.run(0, "analyze", h.latestRun().Dir).stdout.String(), `came to the same outcome`)

	h.run(125, "analyze", "job.log")
	matches(t, h.shell(0, "STEPWATCH_RULES=site.rules stepwatch analyze job.log").stdout.String(), `cannot help`)
}

func TestABadRuleStopsEverything(t *testing.T) {
	h := quickTest(t)
	h.write("site.rules", "error stop (\n\nframe waiting f\n")
	j := h.run(125, "--rules", "site.rules", "touch", "started")
	matches(t, j.stderr.String(),
		`^stepwatch: bad rule at site.rules:1: .*\nstepwatch: bad rule at site.rules:3: .*\n$`)
	h.shell(1, "test -e started")
	matches(t, h.run(125, "--rules", "none", "true").stderr.String(), `cannot read the rules in none: no such file`)
}

func TestLossThatStaysNaNIsReportedOnce(t *testing.T) {
	h := quickTest(t)
	h.write("train.py", `
import time
for step in range(1, 61):
    time.sleep(0.03)
    print(f"step {step} | loss {'nan' if step in (7, 8) or step >= 25 else 1 / step} | lr 0.1", flush=True)
    if step % 10 == 0:
        open(f"model-{step}.pt", "w").write("weights")`)
	j := h.shell(0, "stepwatch "+notifyFlagInShell+" python3 train.py")
	const summary = `the loss has been NaN since step 25; the last checkpoint from before that is \S+/model-[12]0.pt`
	matches(t, j.stderr.String(), `^stepwatch: warning: `+summary+`.*\n$`)
	matches(t, h.read("notified"), `^nan-loss none `+summary+`\n$`)
	matches(t, h.run(0, "report").stdout.String(), summary)
	h.wantRunSummary("1 attempts")
}

// All lines come out of the buffer at the job's exit, so only the names show which checkpoints are good.
func TestNaNLossInBufferedOutput(t *testing.T) {
	h := quickTest(t)
	j := h.run(0, "python3", "-c", `
import time
time.sleep(0.1)
for step in range(1, 41):
    print(f"iter {step}: loss {'nan' if step >= 25 else 0.5}")
    if step % 10 == 0:
        open(f"step_{step}.pt", "w").write("weights")
        time.sleep(0.05)`)
	matches(t, j.stderr.String(), `NaN since step 25; the last checkpoint from before that is \S+/step_20.pt`)
}
