package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// returnnArgs returns the arguments with which Python or torchrun trains the example of RETURNN.
func returnnArgs(args ...string) []string {
	return append([]string{"-m", "returnn", example("returnn/tiny.config")}, args...)
}

// returnnStarts counts the starts of the example, each of which adds one byte to a file.
func (h *home) returnnStarts() int { return len(h.read("returnn-example.starts")) }

// The same faults give the same starts and exit code under RETURNN's own manager and under stepwatch.
func TestRETURNNAsUnderItsManager(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name string
		// faults has an entry "EPOCH:FAULT" for each start that fails.
		faults           string
		args, launcher   string
		starts, exitCode int
	}{
		{name: "a new epoch each time", faults: "2:raise 3:exit0", starts: 3, exitCode: 0},
		{name: "no new epoch", faults: "2:raise 2:exit3", launcher: "mpirun.openmpi -np 1", starts: 2, exitCode: 3},
		{name: "a fixed start", faults: "2:exit3", args: "++start_epoch 1", starts: 1, exitCode: 3},
	} {
		for _, prefix := range []string{"", "stepwatch --max-restarts 1 " + c.launcher} {
			t.Run(c.name+"/"+prefix, func(t *testing.T) {
				if prefix == "" && !*whole {
					t.Skip("this case runs with -whole, since it tests only the pinned version of RETURNN")
				}
				h := slowTest(t).withOlderTorch().withEnv("FAULTS=" + c.faults)
				rnn := h.write("rnn.py", "from returnn.__main__ import main\nif __name__ == '__main__': main()\n")
				command := append([]string{"python", rnn, example("returnn/tiny.config")}, strings.Fields(c.args)...)
				j := h.command(splitArgs(prefix, command...)...).start().wantExit(c.exitCode)
				equal(t, "the starts", h.returnnStarts(), c.starts)
				if prefix != "" && c.args == "" {
					equal(t, "the attempts", len(h.latestRun().Attempts), c.starts)
					matches(t, j.stderr.String(),
						`rank 0 failed with RuntimeError: a fault on purpose`,
						fmt.Sprintf(`RETURNN: latest epoch \d of 3, starts %d, run time`, c.starts))
				}
			})
		}
	}
}

func TestRETURNNHangsUnderTorchrun(t *testing.T) {
	h := slowTest(t).withEnv("FAULTS=2:hang")
	j := h.run(0, splitArgs("--timeout 5 --startup-timeout 120", torchrun(2, returnnArgs()...)...)...)
	matches(t, j.stderr.String(),
		`after step \d+ \(attempt 1\)`,
		`RETURNN has advanced from epoch 0 to 1 of 3`,
		`latest epoch 3 of 3, starts 2`)
	h.wantRunSummary("2 attempts; rank-stuck [1] restart")
}

// The job has too little time for another epoch, so RETURNN sends INT to its process group. The subshell plays the
// worker of the workflow manager Sisyphus, which must get that INT.
func TestRETURNNStopsForResubmission(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.write("job.sh", `#!/bin/bash
		set -m
		(
			trap 'echo the worker is interrupted' INT
			stepwatch "$@"
			echo exit $?
		) &
		wait`)
	args := returnnArgs(
		"++stop_for_resubmission_when_low_time_left", "1",
		"++stop_for_resubmission_safety_factor", "1e9")
	h.runInSlurm(1, "sbatch --output log --time 10 job.sh python "+strings.Join(args, " ")+"; drained").wantExit(0)
	matches(t, h.read("log"), `stopping early`, `the worker is interrupted\nexit 1\n`)
	equal(t, "the starts", h.returnnStarts(), 1)
	_, err := os.Stat(h.path("returnn-example/epoch.001.opt.pt"))
	must(t, err)
}

// The job poses as RETURNN, finishes an epoch, removes its own program and fails, so that the restart cannot launch.
func TestRETURNNIsSummedUpWhenItsRelaunchFails(t *testing.T) {
	h := quickTest(t)
	h.write("train", `#!/usr/bin/env python
import os, socket, time
client = socket.socket(socket.AF_UNIX)
client.connect(os.environ["STEPWATCH_SOCKET"])
client.sendall(b'hello 1\nreturnn {"model": "%s/model", "epochs": 3}\nstep 1\n' % os.getcwdb())
while not os.path.exists("done"):
    time.sleep(0.05)
open("model.001", "w").close()
os.remove("train")
raise SystemExit(1)
`)
	j := h.start("--verbose", "--startup-timeout", "0", "./train")
	j.awaitOutput("look: ") // By now stepwatch has noted the epoch from which the attempt began.
	h.write("done", "")
	j.wantExit(127)
	matches(t, j.stderr.String(), `cannot run "./train"`, `RETURNN: latest epoch 1 of 3, starts 1`)
}
