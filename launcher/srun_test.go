package launcher

import (
	"strings"
	"testing"
)

// parseLine parses a command line that may begin with variables, as in a shell.
func parseLine(line string) (command Command, variables []string) {
	args := strings.Fields(line)
	for strings.Contains(args[0], "=") {
		variables = append(variables, args[0])
		args = args[1:]
	}
	return Parse(args, Host{Name: "here", Stepwatch: "self", Environ: variables}), variables
}

// rewritten returns what becomes of a line of srun, with AGENT for the inserted words, and the warning.
func rewritten(line string) (result, warning string) {
	command, variables := parseLine(line)
	args, _ := command.ForAttempt(nil)
	agent := strings.Join(command.(srunCommand).agentArgs(), " ")
	return strings.Replace(strings.Join(append(variables, args...), " "), agent, "AGENT", 1), command.Warning()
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
		"srun AGENT python train.py --project stepwatch --lr 1",
		"srun python wrapper.py -- stepwatch ./a",
		"srun --help",
		"srun -N2",
	} {
		t.Run(want, func(t *testing.T) {
			got, warning := rewritten(strings.Replace(want, "AGENT ", "", 1))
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
			got, warning := rewritten(line)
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
		if (srunCommand{}).ReportsKilledTask(output, task) != want {
			t.Errorf("task %d counts as killed: %v", task, !want)
		}
	}
}

func TestSrunLeavesNodesOutOnlyIfItHasSpares(t *testing.T) {
	for line, want := range map[string]bool{
		"SLURM_JOB_NUM_NODES=3 srun -N2 ./a":         true,
		"SLURM_JOB_NUM_NODES=3 srun --nodes=2-3 ./a": true,
		"SLURM_JOB_NUM_NODES=2 srun -N2 ./a":         false,
		"SLURM_JOB_NUM_NODES=3 srun ./a":             false,
		"SLURM_JOB_NUM_NODES=3 srun -N2 -w a,b ./a":  false,
		"SLURM_JOB_NUM_NODES=3 mpirun -N 2 ./a":      false,
	} {
		command, _ := parseLine(line)
		if command.CanExclude(1) != want {
			t.Errorf("%q can leave a node out: %v", line, !want)
		}
	}
	command, _ := parseLine("srun -N2 ./a")
	if args, _ := command.ForAttempt([]string{"a", "b"}); args[1] != "--exclude=a,b" {
		t.Errorf("the command line is %q", args)
	}
}

func TestANewSlurmJobIsNamedAfterItsProgram(t *testing.T) {
	for line, want := range map[string]string{
		"srun /bin/train":                "SLURM_JOB_NAME=train",
		"srun -J mine /bin/train":        "",
		"SLURM_JOB_ID=1 srun /bin/train": "",
		"srun --pty bash":                "",
	} {
		command, _ := parseLine(line)
		if _, variables := command.ForAttempt(nil); strings.Join(variables, " ") != want {
			t.Errorf("%q gets the variables %q", line, variables)
		}
	}
}

func TestOnlyAnSrunWithAgentsNeedsAStepForItsStandbys(t *testing.T) {
	for line, want := range map[string]string{
		"SLURM_JOB_NUM_NODES=3 /bin/srun -N2 python a.py":            "/bin/srun 3 self run --standby-host key",
		"SLURM_JOB_NUM_NODES=3 srun stepwatch torchrun a.py":         "srun 3 self run --standby-host key",
		"SLURM_JOB_NUM_NODES=3 srun --container-image=x python a.py": "",
		"SLURM_JOB_NUM_NODES=3 srun --export=NONE python a.py":       "",
		"SLURM_JOB_NUM_NODES=3 python a.py":                          "",
		"srun python a.py":                                           "",
	} {
		command, _ := parseLine(line)
		step, needed := StandbyStep(command, "key")
		if needed != (want != "") || needed && strings.Join(step.Args, " ") != want {
			t.Errorf("%s: the step is %q, %v; want %q", line, step.Args, needed, want)
		}
	}
}
