package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/launcher"
	"stepwatch/supervisor"
	"stepwatch/supervisor/cluster"
)

// withConfigFile gives the test a home with a config file, and returns that file's folder.
func withConfigFile(t *testing.T, text string) string {
	t.Helper()
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CONFIG_HOME", "")
	folder := filepath.Dir(defaultConfigPath())
	writeFile(t, filepath.Join(folder, "config.toml"), text)
	return folder
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

// configOf returns what "stepwatch run" would hand to the supervisor.
func configOf(flags ...string) (config supervisor.Config, err error) {
	app := newApp()
	app.Command(runCommandName).Action = func(c *cli.Context) error {
		config, err = readRunConfig(c)
		return err
	}
	err = app.Run(append(append([]string{"stepwatch", "run"}, flags...), "true"))
	return config, err
}

func mustConfigOf(t *testing.T, flags ...string) supervisor.Config {
	t.Helper()
	config, err := configOf(flags...)
	if err != nil {
		t.Fatal(err)
	}
	return config
}

func wantSame(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestFlagsBeatVariablesWhichBeatTheFile(t *testing.T) {
	withConfigFile(t, `
timeout = "1 min"
busy-timeout = "1d"
kill-after = 7
observe = true
verbose = true
per-rank = true
check = ["a", "b"]
checkpoint = "*.pt"`)
	t.Setenv("STEPWATCH_TIMEOUT", "2min")
	t.Setenv("STEPWATCH_BUSY_TIMEOUT", "2 days")
	t.Setenv("STEPWATCH_OBSERVE", "")
	t.Setenv("STEPWATCH_VERBOSE", "0")
	config := mustConfigOf(t, "--timeout", "3min", "--per-rank=false", "--checkpoint", "*.ckpt")
	wantSame(t, "the flag", config.Machine.Timeout, 3*time.Minute)
	wantSame(t, "the variable", config.Machine.BusyTimeout, 48*time.Hour)
	wantSame(t, "the file", config.Cluster.Node.KillAfter, 7*time.Second)
	wantSame(t, "a toggle with an empty variable", config.Machine.Observe, true)
	wantSame(t, "a toggle that a variable switches off", config.Verbose, false)
	wantSame(t, "a toggle that a flag switches off", config.Machine.PerRank, false)
	wantSame(t, "a list", config.Cluster.Node.Checks, []string{"a", "b"})
	wantSame(t, "a list that a flag replaces", config.Cluster.Node.Checkpoints, []string{"*.ckpt"})
}

func TestConfigFileAsPeopleSaveIt(t *testing.T) {
	for name, text := range map[string]string{
		"clean":                "startup-timeout = \"90min\"\nobserve = true\n",
		"from Windows":         "\ufeffstartup-timeout = \"90min\"\r\nobserve = true\r\n",
		"from a web page":      "startup-timeout\u00a0=\u00a0'90\u00a0min'\robserve = true",
		"with underscores":     "startup_timeout = 5_400\nobserve = 'true'",
		"with a time of Slurm": "  startup-timeout=01:30:00 # as in sbatch\n\n\t\"observe\" = 1",
	} {
		withConfigFile(t, text)
		config := mustConfigOf(t)
		wantSame(t, name, []any{config.Machine.StartupTimeout, config.Machine.Observe}, []any{90 * time.Minute, true})
	}
}

func TestMistakesInTheConfigFile(t *testing.T) {
	for text, want := range map[string]string{
		"# mine\ntimout = 5":                      `config.toml:2: unknown key "timout"; did you mean timeout?`,
		"notify = 'mail'":                         `did you mean on-exit?`,
		"inject = true":                           `unknown key "inject"; the keys are the flags`,
		"\n\ntimeout = 10min":                     `config.toml:3: this is not valid TOML`,
		"timeout = 2 hours":                       `put the value in quotes`,
		"observe = True":                          `write true or false, in lower case`,
		"observe = 'yes'":                         `bad value "yes" for observe at `,
		"timeout = “5m”":                          `use the plain quotes`,
		"timeout: 5":                              `write one setting to a line`,
		"timeout =":                               `config.toml:1: this is not valid TOML`,
		"inline-rules = '''\nerror stop x\n":      `this is not valid TOML`,
		`progress-regex = "step (\d+)"`:           `single quotes`,
		`progress-regex = "\bstep"`:               `single quotes`,
		"\ntimeout = 'soon'":                      `config.toml:2: use a duration`,
		"max-restarts = 1\nmax_restarts = 2":      `config.toml:2: max_restarts is already set in line 1`,
		"[stepwatch]\ntimeout = 5":                `remove the line [stepwatch]`,
		"[[rules]]":                               `write your rules as inline-rules`,
		"rules = ['error stop Licence']":          `write the rules themselves as inline-rules`,
		"restart-args = ['--resume']":             `takes one value, not a list`,
		"on-exit = false":                         `takes a value, not false`,
		"check = [['a']]":                         `takes a text or a number`,
		"config = 'other.toml'":                   `cannot name another config file`,
		"dir = '$NO_SUCH_VARIABLE/runs'":          `the variable NO_SUCH_VARIABLE is not set`,
		"\ninline-rules = '''\n\nerror x y\n'''":  `config.toml:4: its second word is "x"`,
		"inline-rules = [\n'error stop a',\n'b']": `config.toml:3: it begins with "b"`,
		"rescue = true\nno-inject = true":         `it needs the Python hook`,
	} {
		withConfigFile(t, text)
		if _, err := configOf(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives the error %v, want one with %q", text, err, want)
		}
	}
}

func TestNothingIsReadFromTheWorkingDirectory(t *testing.T) {
	folder := withConfigFile(t, "rules = 'site.rules'\ninline-rules = 'error retry inline'\ndir = '~/runs'")
	writeFile(t, filepath.Join(folder, "site.rules"), "error stop mine")
	t.Chdir(t.TempDir())
	for _, path := range []string{"config.toml", "stepwatch/config.toml", ".config/stepwatch/config.toml"} {
		writeFile(t, path, "observe = true")
	}
	writeFile(t, "site.rules", "error stop foreign")

	t.Setenv("XDG_CONFIG_HOME", ".")
	config := mustConfigOf(t)
	wantSame(t, "--observe", config.Machine.Observe, false)
	wantSame(t, "--dir", config.Dir, os.Getenv("HOME")+"/runs")
	wantSame(t, "the rules", config.Cluster.Node.Rules.UserRules(),
		fmt.Sprintf("[{%s/site.rules:1 error stop mine} {%[1]s/config.toml:2 error retry inline}]", folder))

	t.Setenv("HOME", "")
	wantSame(t, "--observe without a home", mustConfigOf(t).Machine.Observe, false)
	wantSame(t, "--observe from a named file", mustConfigOf(t, "--config", "config.toml").Machine.Observe, true)
	_, err := configOf("--config", "missing.toml")
	wantSame(t, "a missing file", err, "cannot read the settings in missing.toml: no such file or directory")
}

func TestSettingsOfTheFileGiveWayToThisJob(t *testing.T) {
	t.Setenv("SLURM_JOB_ID", "")
	withConfigFile(t, "rescue = true\nrequeue-before = '10min'\nprogress-regex = 'step'\ndir = '/runs/$SLURM_JOB_ID'")
	config := mustConfigOf(t, "--no-inject", "--no-capture")
	wantSame(t, "--rescue", config.Cluster.Node.RescuesTrainers, false)
	wantSame(t, "whether there is a pattern", config.Cluster.Node.ProgressPattern != nil, false)
	wantSame(t, "the warnings", config.Warnings, []string{})
	wantSame(t, "what agents get", config.Cluster.Flags,
		"map[no-capture:[true] no-inject:[true] requeue-before:[10min]]")

	withConfigFile(t, "no-inject = true")
	wantSame(t, "the hook under --rescue", mustConfigOf(t, "--rescue").Cluster.Node.Inject, true)
}

func TestInnerAgentHasTheSettingsOfItsLeader(t *testing.T) {
	withConfigFile(t, "save-timeout = 11\nreap-timeout = 12\ninline-rules = 'error stop mine'")
	t.Setenv("STEPWATCH_KILL_AFTER", "1")
	// These rules are too many to be sent, so the agent reads their file.
	rules := filepath.Join(t.TempDir(), "many.rules")
	writeFile(t, rules, strings.Repeat("error stop many\n", 1000))
	leader := mustConfigOf(t, "--kill-after", "2", "--rules", rules)

	// The agent's node has another home, and its launcher sets a variable of its own.
	withConfigFile(t, "this file is not read")
	contact, _ := json.Marshal(cluster.Contact{Flags: leader.Cluster.Flags})
	t.Setenv(launcher.ContactVariable, string(contact))
	t.Setenv("OMPI_COMM_WORLD_RANK", "1")
	t.Setenv("OMPI_COMM_WORLD_SIZE", "2")
	t.Setenv("STEPWATCH_REAP_TIMEOUT", "13")
	agent := mustConfigOf(t).Cluster.Node
	wantSame(t, "a flag that has beaten a variable", agent.KillAfter, 2*time.Second)
	wantSame(t, "a setting of the leader's file", agent.SaveTimeout, 11*time.Second)
	wantSame(t, "the agent's own variable", agent.ReapTimeout, 13*time.Second)
	wantSame(t, "the rules", agent.Rules.UserRules(), leader.Cluster.Node.Rules.UserRules())
}

func FuzzConfigFile(f *testing.F) {
	f.Add("timeout = '5m'\ncheck = ['a']\ninline-rules = '''\nerror stop x'''\n[a.b]")
	f.Fuzz(func(t *testing.T, text string) {
		_, err := parseConfigFile("config.toml", text)
		if err != nil && !strings.HasPrefix(err.Error(), "config.toml:") {
			t.Errorf("the error %q names no line", err)
		}
	})
}
