package e2e

import (
	"testing"
)

const configPath = ".config/stepwatch/config.toml"

func TestConfigFileServesEveryCommand(t *testing.T) {
	h := quickTest(t)
	h.write(configPath, `
max-restarts = 1
on-exit = "echo $STEPWATCH_OUTCOME >>exits"
check = "echo checked >>checks; stepwatch probe || true"
inline-rules = '''
error stop ^licence expired
'''`)
	h.write("log", "step 1 loss 0.5\nstep 2 loss 0.4\nlicence expired\n")
	matches(t, h.run(0, "analyze", "log").stdout.String(), `licence expired`)
	j := h.run(1, "sh", "-c", "stepwatch beat; echo licence expired >&2; exit 1")
	matches(t, j.stderr.String(), `the rule at \S+config.toml:6 forbids a restart`)
	equal(t, "the calls of --on-exit", h.read("exits"), "failed\n")
	// The node is checked before the start and after the failure. A check that calls probe does not call itself.
	equal(t, "the checks", h.read("checks"), "checked\nchecked\n")

	// A replay applies the rules that the run has stored, and not those of today's file.
	h.write("other/stepwatch/config.toml", "inline-rules = 'error ignore licence'")
	j = h.shell(0, "XDG_CONFIG_HOME=$PWD/other stepwatch analyze "+h.latestRun().Dir)
	matches(t, j.stdout.String(), `The run came to the same outcome`, `forbids a restart`)

	// Neither a trial of doctor's nor a run without the file starts the user's command.
	h.run(0, "doctor", "--", "env")
	h.run(0, "--config", "/dev/null", "true")
	equal(t, "the calls of --on-exit", h.read("exits"), "failed\n")
}

func TestDoctorShowsTheSettingsAndTheirSources(t *testing.T) {
	h := quickTest(t).withEnv("STEPWATCH_KILL_AFTER=20", "STEPWATCH_TIMOUT=5")
	h.write(configPath, "timeout = '1h'\nkill-after = 10\nbusy-timeout = '1d'\non-exit = 'notify --token s3cr3tvalue'")
	j := h.run(0, "doctor", "--", "stepwatch", "--timeout", "10min", "env")
	matches(t, j.stdout.String(),
		`(?m)^timeout +--timeout +10min$`,
		`(?m)^kill-after +STEPWATCH_KILL_AFTER +20$`,
		`(?m)^busy-timeout +\S+config.toml:3 +1d$`,
		`(?m)^on-exit +\S+config.toml:4 +notify --token \[redacted\]$`,
		`(?m)^max-restarts +default +3$`,
		`(?m)^no +settings +STEPWATCH_TIMOUT .*did you mean STEPWATCH_TIMEOUT\?`)

	h.write(configPath, "\ntimout = 5")
	const problem = `config.toml:2: unknown key "timout"; did you mean timeout\?`
	matches(t, h.run(0, "doctor").stdout.String(), `(?m)^no +settings +\S+`+problem, `(?m)^ok +hook`)
	matches(t, h.run(125, "true").stderr.String(), problem)
}

func TestCommandThatStartsStepwatchDoesNotCallItself(t *testing.T) {
	h := quickTest(t)
	h.write(configPath, `on-exit = 'echo called >>calls; [ $(wc -l <calls) -gt 3 ] || stepwatch true'`)
	h.run(0, "true")
	equal(t, "the calls", h.read("calls"), "called\n")
	// A job that such a command submits inherits the command's variables.
	h.withEnv("STEPWATCH_EVENT=exit").run(0, "true")
	equal(t, "the calls", h.read("calls"), "called\ncalled\n")
}

func TestMistypedSettings(t *testing.T) {
	h := quickTest(t)
	matches(t, h.run(125, "--notify", "x", "true").stderr.String(), `did you mean --on-exit\?`)
	matches(t, h.run(125, "--timeout", "2", "hours", "true").stderr.String(), `in quotes, as in "2 hours"`)
	matches(t, h.run(127, "rusn", "--all").stderr.String(), `did you mean stepwatch runs\?`)
	matches(t, h.run(0, "runs").stdout.String(), `^no run is recorded`)
	// A stepwatch within a job, or within a user's command, knows the variables that it finds there.
	const nested = "stepwatch --on-exit 'stepwatch true' " +
		"--warm-restart --rescue --extend-timeouts stepwatch true"
	equal(t, "the messages", h.shell(0, nested).stderr.String(), "")

	h.withEnv("STEPWATCH_MAX_RESTART=0")
	matches(t, h.run(0, "true").stderr.String(),
		`^stepwatch: warning: STEPWATCH_MAX_RESTART .* did you mean STEPWATCH_MAX_RESTARTS\?\n$`)
}

func TestJobStartsIfTheFolderOfTheConfigFileHangs(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	dir, _ := h.hungMount(false)
	j := h.withEnv("XDG_CONFIG_HOME="+dir).run(0, "echo", "started")
	equal(t, "the output", j.stdout.String(), "started\n")
	matches(t, j.stderr.String(), `does not answer, so any settings in that file are ignored`)
}
