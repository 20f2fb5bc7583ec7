package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stepwatch/record"
)

// secretMark is the start of every secret in these tests. All the secrets are invented.
const secretMark = "Zq7m"

const inventedToken = secretMark + "K2vXw9LpR4tY"

// wantNoSecretIn searches files and folders, whose names are separated by spaces. Each of them must exist.
func (h *home) wantNoSecretIn(paths string) {
	h.t.Helper()
	// grep exits with 1 if nothing matches, and with 2 if a path is missing.
	found := h.shell(0, "grep -r "+secretMark+" "+paths+"; [ $? = 1 ]").stdout.String()
	equal(h.t, "what has leaked", found, "")
}

// awaitPhase waits until the status of the only run shows a phase.
func (h *home) awaitPhase(name string) {
	h.t.Helper()
	eventually(h.t, "the phase "+name, func() bool {
		paths, _ := fs.Glob(os.DirFS(h.dir), ".local/state/stepwatch/runs/*/status.json")
		return len(paths) == 1 && strings.Contains(h.read(paths[0]), `"phase":"`+name+`"`)
	})
}

// The job's own output and the hook's environment keep their secrets. Everything that stepwatch writes is redacted.
func TestSecretsOfACrashGoNowhere(t *testing.T) {
	const token = secretMark + "K2vXw9LpR4tYb8NcD3fGh6Js"
	const key = secretMark + "-first-line\n" + secretMark + "-second\n" + secretMark + "="
	h := quickTest(t).withEnv("HF_TOKEN="+token, "SIGNING_KEY="+key, "TOKENIZER_NAME=meta-llama/Llama-3.1-8B")
	// The dots put the token across the limits at which stepwatch cuts long lines and messages.
	h.write("train.py", `
import os, sys, stepwatch
stepwatch.beat(1)
token = os.environ["HF_TOKEN"]
key = os.environ["SIGNING_KEY"]
print(os.environ["TOKENIZER_NAME"])
print(key)
print(*sys.argv[1:])
print("." * 495 + token)
print("." * 4090 + token, flush=True)
message = f"{token} {key} {key!r} {sys.argv[2]} "
raise ValueError(message.ljust(900 - len("ValueError: ") - 7, ".") + token)
`)
	arguments := []string{
		"--api-key", secretMark + "-option",
		"wandb.api_key=" + secretMark + "-hydra",
		"s3://me:" + secretMark + "@bucket",
		"--max-tokens=4096",
	}
	const hook = `
		cat >incident.json
		echo "$STEPWATCH_SUMMARY" >summary
		echo "$HF_TOKEN" >token-in-hook`
	j := h.run(1, append([]string{"--max-restarts", "0", "--on-incident", hook, "python", "train.py"}, arguments...)...)

	matches(t, j.stdout.String(), key+"\n"+strings.Join(arguments, " ")+"\n", `\.{999}`+token)
	equal(t, "the token in the hook's environment", h.read("token-in-hook"), token+"\n")
	_, messages, _ := strings.Cut(j.stderr.String(), "stepwatch: the job crashed")
	h.write("messages", messages)
	h.run(0, "report", "--html", "page.html")
	h.wantNoSecretIn(".local incident.json summary messages page.html")
	matches(t, h.read("summary"),
		`^rank 0 failed with ValueError: \[redacted\] \[redacted\] '\[redacted\]' \[redacted\] \.+\[redacted\]; `)
	equal(t, "the command", strings.Join(h.latestRun().Command, " "),
		"python train.py --api-key [redacted] wandb.api_key=[redacted] s3://me:[redacted]@bucket --max-tokens=4096")
	matches(t, strings.Join(h.onlyIncident().Output, "\n"), `(?m)^meta-llama/Llama-3\.1-8B$`)
}

// The token is set by a wrapper script, so the token is missing from stepwatch's own environment.
func TestSecretsOfAStallGoNowhere(t *testing.T) {
	h := quickTest(t)
	h.write("wrapper.sh", `#!/bin/sh
		export HF_TOKEN=`+inventedToken+`
		exec python train.py`)
	h.write("train.py", `
import os, time, stepwatch
token = os.environ["HF_TOKEN"]
stepwatch.beat(1)
with stepwatch.phase("fetch-" + token):
    print("using", token, flush=True)
    exec(compile("time.sleep(600)", f"/cache/{token}.py", "exec"))
`)
	const collect = `cat >facts.json; tr '\0' ' ' </proc/$STEPWATCH_PID/environ`
	j := h.start("--verbose", "--collect", collect, "--metrics-file", "job.prom", "./wrapper.sh")
	h.awaitPhase("fetch-[redacted]")
	var dump record.Incident
	eventually(t, "the frame in a dump", func() bool {
		dump = decodeStdout[record.Incident](h.run(0, "dump", "--json"))
		return len(dump.Groups) > 0 && dump.Groups[0].Location == "<module> ([redacted].py:1)"
	})
	h.shell(0, fmt.Sprintf(`
		stepwatch dump --all >dump
		stepwatch dump --all --pid %d >>dump
		stepwatch restart`, dump.Groups[0].PIDs[0]))
	j.awaitOutput(`restart on request`)
	j.signal(syscall.SIGTERM)
	j.wantExit(143)

	h.write("messages", j.stderr.String())
	h.wantNoSecretIn(".local dump facts.json job.prom messages")
	matches(t, h.onlyIncident().Collected[0].Output, `HF_TOKEN=\[redacted\] `)
}

func TestSecretsOfACheckGoNowhere(t *testing.T) {
	h := quickTest(t).withEnv("HF_TOKEN=" + inventedToken)
	// The check has a secret in its command line, and prints another across the limit at which its output is cut.
	const check = `: --password ` + secretMark + `; printf '%297s%s' x $HF_TOKEN | tr ' ' .; exit 1`
	const hook = `
		cat >facts
		echo "$STEPWATCH_REASON" >>facts
		echo $HF_TOKEN >&2
		exit 1`
	j := h.run(75, "--check", check, "--on-cordon", hook, "true")
	probe := h.run(1, "probe", "--json", "--check", check)
	h.write("messages", j.stderr.String()+probe.stdout.String())
	h.wantNoSecretIn(".local facts messages")
	matches(t, h.run(0, "nodes").stdout.String(), `--password \[redacted\]; .* failed: \.+x\[redacted\]\n`)
}

// These secrets equal texts that stepwatch itself needs: a date, an event, a JSON key, an exception's type, the node's
// name and the program's name.
func TestRedactionLeavesStructureAndDecisionsAlone(t *testing.T) {
	today := time.Now().Format(time.DateOnly)
	h := quickTest(t).withEnv("CACHE_KEY="+today, "A_SECRET="+today, "B_SECRET=run-started", "C_SECRET=exit_code",
		"D_SECRET=NameError", "E_SECRET=node-0017", "F_SECRET=stepwatch")
	j := h.run(1, "--node-name", "node-0017", "--dir", today, "--on-incident", `ls "$STEPWATCH_RUN_DIR" >listing`,
		"python", "-c", "import stepwatch; stepwatch.beat(1); mistake")
	matches(t, j.stderr.String(), `stop: the script has an error`, `stepwatch report \S+/`+today+"\n")
	matches(t, h.read("listing"), `events.jsonl`)
	run := h.latestRun()
	equal(t, "the damage", len(run.Damage), 0)
	equal(t, "the host", run.Host, "node-0017")
	equal(t, "the exit code", *run.ExitCode, 1)
	matches(t, h.onlyIncident().Summary, `failed with \[redacted\]: name 'mistake'`)
	// The evidence has lost the error's type, so the replay cannot agree with the run, and must say why.
	matches(t, h.run(0, "analyze", today).stdout.String(), `ANOTHER outcome`, `Note: .* error was redacted`)

	h.run(75, "--node-name", "node-0017", "--check", "false", "true")
	h.wantCordonedNodes("node-0017")
	h.shell(1, `grep -rE '"(time|expires)": ?"[^"]*redacted' .local `+today)
}

// The second run recognises the first run's failure, although the stored failure has been redacted.
func TestStoredBudgetHoldsNoSecretAndStillCounts(t *testing.T) {
	h := quickTest(t).withEnv("HF_TOKEN=" + inventedToken)
	const script = `
		stepwatch beat --step 5
		echo "$HF_TOKEN address already in use"
		exit 3`
	h.run(3, "--job-id", "one", "--max-restarts", "0", "sh", "-c", script)
	j := h.run(3, "--job-id", "one", "sh", "-c", script)
	matches(t, j.stderr.String(), `the same failure after step 5 twice`)
	h.wantRunSummary("1 attempts; crash [] stop")
	h.wantNoSecretIn(".local")
}

func TestSecretThatOnlyAnAgentKnows(t *testing.T) {
	h := quickTest(t).withEnv("STEPWATCH_LEADER="+freeAddress(t), "STEPWATCH_NODES=2", "WORLD_SIZE=2",
		"STEPWATCH_MAX_RESTARTS=0")
	h.write("train.py", `
import os, time, stepwatch
token = os.environ.get("HF_TOKEN")
stepwatch.beat(1)
with stepwatch.phase(os.environ.get("WANDB_API_KEY", "wait")):
    while not (token and os.path.exists("crash")):
        time.sleep(0.05)
raise ValueError("refused " + token)
`)
	leader := h.startPeer(0, "stepwatch python train.py")
	const agentSecrets = "HF_TOKEN=" + inventedToken + " WANDB_API_KEY=" + secretMark + "-b8NcD3fGh6Js"
	agent := h.startPeer(1, agentSecrets+" stepwatch python train.py")
	h.awaitPhase("[redacted]")
	h.write("crash", "")
	wantAllExit(1, leader, agent)
	matches(t, leader.stderr.String(), `pod1: rank 1 failed with ValueError: refused \[redacted\]`)
	h.wantNoSecretIn(".local")
}

// The secret is in the job's arguments and output, in the output of --collect, and in the output of a check that fails
// after the hang. No record may hold the secret, and only the owner may read the records.
func TestRecordsHoldNoSecrets(t *testing.T) {
	h := quickTest(t).withEnv(`HF_TOKEN=hf_Sup3r"Secret`, "TOKENIZERS_PARALLELISM=false")
	h.shell(75, `
		stepwatch `+shortTimeoutFlags+` --collect env --check '[ ! -e up ] || ! echo $HF_TOKEN' sh -c '
			touch up
			echo $0 false
			stepwatch beat
			sleep 600' "$HF_TOKEN"`)
	h.run(0, "report", "--html", "page.html")
	// "false" stays, because TOKENIZERS_PARALLELISM only looks like the name of a token.
	equal(t, "the output", h.onlyIncident().Output[0], "[redacted] false")
	h.shell(0, `! grep -r Sup3r .local page.html`)
	h.shell(0, `[ -z "$(find .local/state/stepwatch page.html ! -type l -perm /077)" ]`)
}
