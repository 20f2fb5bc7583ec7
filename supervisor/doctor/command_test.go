package doctor

import (
	"os"
	"strings"
	"testing"
)

func TestTheTinyJobTakesThePlaceOfTheTraining(t *testing.T) {
	for line, want := range map[string]string{
		"env -i":                 "env -i python3",
		"./wrapper.sh python":    "./wrapper.sh python",
		"python train.py --lr 3": "python",
		"uv run /env/bin/python3.12 -I -u -m train -E":   "uv run /env/bin/python3.12 -I -u",
		"srun -N2 torchrun --nproc-per-node 8 train.py":  "srun -N2 python3",
		"srun /env/bin/accelerate launch train.py":       "srun /env/bin/python3",
		"uv run train.py --exe python":                   "uv run python3",
		"apptainer run a.sif train.py":                   "apptainer run a.sif",
		"uv run -m train":                                "uv run python3",
		"srun -m block ./train.py":                       "srun -m block python3",
		"env SCRIPT=train.py EXE=/bin/python":            "env SCRIPT=train.py EXE=/bin/python python3",
		"docker run --rm python:3.12":                    "docker run --rm python:3.12 python3",
		"docker run --rm python python train.py":         "docker run --rm python python",
		"uv run --python python3.12 --frozen train.py":   "uv run --python python3.12 --frozen python3",
		"conda run -n python3":                           "conda run -n python3 python3",
		"conda run -n python3 --live-stream python a.py": "conda run -n python3 --live-stream python",
		"time -p python train.py --exe python":           "time -p python",
		"sudo -n python -m train":                        "sudo -n python",
	} {
		got := strings.Join(withJob(strings.Fields(line), "", "JOB"), " ")
		if got != want+" -c JOB" {
			t.Errorf("%q becomes %q", line, got)
		}
	}
	if got := withJob([]string{"python", "-I", "a.py"}, "mine", "JOB"); strings.Join(got, " ") != "mine -I -c JOB" {
		t.Errorf("with --python the command is %q", got)
	}
}

func TestTheTrainingIsFoundInAScriptOnTheCommandLine(t *testing.T) {
	for script, want := range map[string]string{
		"cd src;python -u train.py --lr 3 | tee log":  `cd src;python -u -c "JOB"`,
		"module load python && torchrun train.py":     `module load python && python3 -c "JOB"`,
		"conda activate python3\npython a.py\n./b.py": "conda activate python3\npython -c \"JOB\"",
		`module load python; exec "$@"`:               `module load python; exec "$@" sh python3 -c JOB`,
		`PYTHONPATH=/a:$PYTHONPATH exec "$@" >"$0"`:   `PYTHONPATH=/a:$PYTHONPATH exec "$@" >"$0" sh python3 -c JOB`,
	} {
		got := strings.Join(withJob([]string{"bash", "-c", script, "sh"}, "", "JOB")[2:], " ")
		if got != want {
			t.Errorf("%q becomes %q", script, got)
		}
	}
}

func TestAScriptWithItsOwnTrainingIsFound(t *testing.T) {
	t.Chdir(t.TempDir())
	for text, want := range map[string]string{
		"cd src\npython train.py":              "job.sh",
		"srun torchrun train.py # not \"$@\"":  "job.sh",
		`python train.py --data /d "$@"`:       "job.sh",
		`python train.py --config "$1"`:        "job.sh",
		"python prepare.py\nexec \"$@\"":       "",
		`torchrun $ENTRY "$@"`:                 "job.sh",
		"echo \"args: $@\"\npython train.py":   "job.sh",
		"ARGS=(\"$@\")\npython train.py":       "job.sh",
		`exec python -I "$@"`:                  "",
		"# Usage: job.sh python a.py\n. ./lib": "job.sh",
		"rm -rf out; mytrainer fit":            "job.sh",
		"$PY -m train":                         "job.sh",
	} {
		if err := os.WriteFile("job.sh", []byte(text), 0o700); err != nil {
			t.Fatal(err)
		}
		got := findTrainingScript([]string{"srun", "-l", "./job.sh", "--lr", "3"})
		if strings.TrimPrefix(got, "./") != want {
			t.Errorf("with %q the script is %q", text, got)
		}
	}
}
