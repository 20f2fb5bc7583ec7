package e2e

import (
	"os"
	"strings"
	"testing"
)

// Each trainer's example hangs once. Here the hang waits for the standby, and each rank says whether it is a fork of
// it.
func TestWarmRestartOfTrainers(t *testing.T) {
	if !*withTrainers {
		t.Skip(`only in "make trainers"`)
	}
	const (
		hang = "threading.Event().wait()"
		// RETURNN's example has a variable called faults, and lacks its own folder on sys.path.
		waitThenHang = `f = __import__("runpy").run_path("faults.py"); ` +
			`f["wait_until"](f["standby_is_settled"]); ` + hang
		sayIfWarm = "\nopen('forks', 'a').write(str('sw-standby' in open('/proc/self/maps').read()) + ' ')\n"
	)
	for _, c := range []struct {
		name, example, command string
		ranks                  int
		wantOutput             string
	}{
		{"Lightning", "trainers/with_lightning.py", "python train.py", 2, `finished at step 40`},
		{
			"accelerate", "trainers/with_transformers.py", "accelerate launch --cpu train.py", 1,
			`finished at step 40`,
		},
		{
			"RETURNN", "returnn/tiny.config", strings.Join(torchrun(2, "-m", "returnn", "train.py"), " "), 2,
			`latest epoch 3 of 3, starts 2`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newHome(t, "plain").withWarmRestarts().withEnv("FAULTS=2:hang")
			source, err := os.ReadFile(example(c.example))
			must(t, err)
			script := strings.Replace(string(source), hang, waitThenHang, 1)
			// Most scripts import PyTorch before Lightning, which then sets a variable for its other ranks.
			script = strings.Replace(script, "import lightning\nimport torch\n", "import torch\nimport lightning\n", 1)
			h.write("train.py", strings.Replace(script, "\nimport torch\n", "\nimport torch"+sayIfWarm, 1))
			j := h.run(0, splitArgs(warmFlags+" --timeout 10 "+c.command)...)
			matches(t, j.stdout.String()+j.stderr.String(), c.wantOutput)
			notes := h.wantStarts("cold warm")
			t.Log(notes)
			equal(t, "whether PyTorch was left out", strings.Contains(notes, "could not preload"), false)
			wantForks := strings.Repeat("False ", c.ranks) + strings.Repeat("True ", c.ranks)
			equal(t, "which ranks were forks", h.read("forks"), wantForks)
			attempts := h.warmRun().Attempts
			t.Logf("the first step came after %v cold, and after %v warm",
				attempts[0].FirstStep.Sub(attempts[0].Started), attempts[1].FirstStep.Sub(attempts[1].Started))
		})
	}
}
