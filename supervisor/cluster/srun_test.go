package cluster

import (
	"strings"
	"testing"
)

// rewritten returns what becomes of a line that may begin with a variable, and the warning.
func rewritten(t *testing.T, line string) (command, warning string) {
	words := strings.Fields(line)
	name, value, isVariable := strings.Cut(words[0], "=")
	if isVariable {
		t.Setenv(name, value)
		words = words[1:]
	}
	s := parseSrun(words)
	agent := strings.Join(append(s.shell(), "-c", insertedAgent, "self"), " ")
	command = strings.Replace(strings.Join(s.command("self", nil), " "), agent, "AGENT", 1)
	if isVariable {
		command = name + "=" + value + " " + command
	}
	return command, s.warning("self")
}

func TestAgentsArePutIntoSrun(t *testing.T) {
	for _, want := range []string{
		"srun AGENT python a.py",
		"/bin/srun -N 2 -n4 -lu --gpus 8 AGENT python -c x",
		"srun --exclusive --mem=1G -K1 -vn 2 -- AGENT ./a",
		"srun --kill-on-bad --cpu-bind none AGENT ./a",
		"srun --oom-kill-step AGENT python train.py",
		"srun --resv-ports --whole --send-libs --spread-segments AGENT python train.py",
		"srun -F hosts -koff -lI -J -x AGENT python train.py",
		"srun --job-name -- AGENT python train.py",
		"srun --site-option=1 --part=gpu AGENT python train.py",
		"srun --container-image x.sqsh --container-entrypoint-log AGENT python train.py",
		"srun --export=all,A=1 AGENT ./a",
		"SLURM_EXPORT_ENV=NONE srun --export ALL AGENT ./a",
		"srun env A=1 /opt/stepwatch ./a",
		"srun --site-switch stepwatch ./a",
		"srun AGENT python train.py --log=runs/stepwatch --out runs/stepwatch",
		"srun --help",
		"srun -N2",
	} {
		t.Run(want, func(t *testing.T) {
			got, warning := rewritten(t, strings.Replace(want, "AGENT ", "", 1))
			if got != want || warning != "" {
				t.Errorf("got %q, and the warning %q", got, warning)
			}
		})
	}
}

func TestSrunRunsUnchangedWhereWeAreNotSure(t *testing.T) {
	for line, reason := range map[string]string{
		"srun --site-switch python train.py":   "--site-switch",
		"srun --site-option 1 python train.py": "--site-option",
		"srun --prof python train.py":          "--prof",
		"srun --gpu python train.py":           "--gpu",
		"srun -ly python train.py":             "-ly",
		"srun -n1 ./a : -n1 ./b":               "several components",
		"srun --multi-p tasks.conf":            "--multi-prog",
		"SLURM_SRUN_MULTI=1 srun tasks.conf":   "--multi-prog",
		"srun --bcast=/tmp/a ./a":              "--bcast",
		"SLURM_BCAST=/tmp/a srun ./a":          "--bcast",
		"srun --expo=A=1 ./a":                  "--export",
		"SLURM_EXPORT_ENV=NONE srun ./a":       "--export",
		"srun --container /bundle ./a":         "container",
		"srun --pty bash":                      "terminal",
	} {
		t.Run(line, func(t *testing.T) {
			got, warning := rewritten(t, line)
			if got != line || !strings.Contains(warning, reason) {
				t.Errorf("got %q, and the warning %q", got, warning)
			}
		})
	}
}

func TestSrunNamesTheTasksThatWereKilled(t *testing.T) {
	output := []string{
		"srun: error: node2: task 1: Killed",
		"srun: error: node3: tasks 4-6,9: Out Of Memory",
		"srun: error: node1: task 0: Exited with exit code 1",
	}
	for task, want := range map[int]bool{0: false, 1: true, 3: false, 5: true, 7: false, 9: true} {
		if reportsKilledTask(output, task) != want {
			t.Errorf("task %d counts as killed: %v", task, !want)
		}
	}
}
