package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stepwatch/supervisor/doctor"
)

const allWrapperChecks = "job hook heartbeats stacks kill"

// doctorTest prepares a home with a training that must never start. When the test ends, doctor must have left nothing.
func doctorTest(t *testing.T) *home {
	t.Helper()
	h := quickTest(t)
	h.write("train.py", `open("trained", "w")`)
	t.Cleanup(func() {
		for _, pattern := range []string{"trained", ".local/state/stepwatch", "stepwatch-doctor-*"} {
			left, _ := filepath.Glob(h.path(pattern))
			equal(t, "what is left", strings.Join(left, " "), "")
		}
	})
	return h
}

// wantDoctor runs doctor, and checks which checks pass. It returns a line of message and remedy for each check.
func (h *home) wantDoctor(wantPassing string, args ...string) string {
	h.t.Helper()
	results := decodeStdout[struct{ Checks []doctor.Result }](h.run(0, splitArgs("doctor --json", args...)...)).Checks
	var passing, lines []string
	for _, result := range results {
		equal(h.t, "whether "+result.Check+" has a remedy", result.Remedy != "", !result.Works)
		lines = append(lines, result.Check+": "+result.Message+" -> "+result.Remedy)
		if result.Works {
			passing = append(passing, result.Check)
		}
	}
	text := strings.Join(lines, "\n")
	if got := strings.Join(passing, " "); got != wantPassing {
		h.t.Errorf("%q pass, want %q:\n%s", got, wantPassing, text)
	}
	return text
}

func TestDoctorTriesAWrapper(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ wrapper, command, passing, message string }{
		"a pasted line": {
			`exec $@`, "stepwatch --timeout 5 ./wrapper.sh python3 train.py --lr 3",
			allWrapperChecks, `starts: ./wrapper.sh python3 -c TINY_JOB(?s:.*)from 1 rank on 1 node`,
		},
		"uv run": {"", "uv run --no-project --offline torchrun train.py", allWrapperChecks, `those of Python 3`},
		"PYTHONPATH replaced": {
			`PYTHONPATH=/code exec "$@"`, "./wrapper.sh",
			"job heartbeats stacks kill", `hook: PYTHONPATH has been replaced -> .*with pip.*keep the old value`,
		},
		"isolated Python": {
			"", "/usr/bin/python3 -I train.py", "job heartbeats stacks kill",
			`hook: .*-I or -E.* -> install stepwatch with pip`,
		},
		"environment cleared": {
			"", "env -i", "job stacks kill", `STEPWATCH_SOCKET is missing.* -> put stepwatch inside the wrapper`,
		},
		"socket unreachable": {
			"", "env STEPWATCH_SOCKET=/nowhere", "job hook stacks kill",
			`cannot connect.* -> put stepwatch inside the wrapper`,
		},
		"output and TERM kept back": {`trap : TERM; "$@" >/dev/null`, "./wrapper.sh", allWrapperChecks, ``},
		"arguments ignored": {
			`echo hello; exit; "$@"`, "./wrapper.sh", "", `ended without running the job.*\nhello -> .*exec`,
		},
		"a training of its own": {`python3 train.py`, "./wrapper.sh", "", `wrapper.sh was not run`},
		"steps of its own": {
			`while stepwatch beat; do sleep 0.1; done; "$@"`, "./wrapper.sh", "", `has started a training of its own`,
		},
		"a missing command": {"", "no-such", "", `missing or cannot run.*\nstepwatch: .*no-such`},
		"a failure": {
			`echo no image >&2; exit 3; "$@"`, "./wrapper.sh", "", `exit code 3; its last output:\nno image ->`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := doctorTest(t).withEnv("STEPWATCH_ON_INCIDENT=touch trained")
			h.write("wrapper.sh", "#!/bin/bash\n"+c.wrapper)
			matches(t, h.wantDoctor(c.passing, splitArgs("-- "+c.command)...), c.message)
		})
	}
}

func TestDoctorKeepsExportedFunctions(t *testing.T) {
	h := doctorTest(t).withEnv("BASH_FUNC_module%%=() { echo loaded; }")
	matches(t, h.wantDoctor("", "--", "bash", "-c", `module load cuda; exit; "$@"`), `output:\nloaded`)
}

// Like Docker's client, the stand-in hands its command to a server outside stepwatch's process tree.
func TestDoctorSaysThatDockerIsOutOfReach(t *testing.T) {
	h := doctorTest(t)
	h.write("docker", `#!/bin/bash
		env printf '%s\0' "${@:4}" >request
		cat reply`)
	h.shell(0, "mkfifo request reply")
	server := h.command("bash", "-c", `mapfile -d '' command <request; exec "${command[@]}" >reply`).start()
	text := h.wantDoctor("job", "--", "./docker", "run", "--rm", "image")
	matches(t, text, `kill: a hung job would not be ended.* -> .*docker run --entrypoint stepwatch`)
	server.signal(syscall.SIGKILL)
}

func TestDoctorEndsACommandThatHangs(t *testing.T) {
	t.Parallel()
	const hang = `touch started; sleep 600; "$@"`
	t.Run("at the deadline", func(t *testing.T) {
		text := doctorTest(t).wantDoctor("", "--timeout", "1", "--", "sh", "-c", hang)
		matches(t, text, `has not started the job within 1s.*raise --timeout`)
	})
	t.Run("at Ctrl-C", func(t *testing.T) {
		h := doctorTest(t)
		j := h.start("doctor", "--", "sh", "-c", hang)
		eventually(t, "the command's start", func() bool {
			_, err := os.Stat(h.path("started"))
			return err == nil
		})
		j.signalGroup(syscall.SIGINT)
		equal(t, "the output", j.wantExit(130).stdout.String(), "")
	})
}

func TestDoctorTriesPyxisOnTwoNodes(t *testing.T) {
	j := pyxisTest(t).runWithPyxis(`
		stepwatch doctor -- srun $image python3 /opt/train.py
		test ! -e .local/state/stepwatch`)
	matches(t, j.stdout.String(),
		`^ok  job .*\nok  hook .*\nok  heartbeats .* 2 ranks on 2 nodes\nok  stacks .*\nok  kill .*\n$`)
}
