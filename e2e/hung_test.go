package e2e

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// These tests put stepwatch's own files, or the job's command, on a file system that never answers.

func TestJobStartsWithAHungFileSystem(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, variable := range []string{"XDG_STATE_HOME", "TMPDIR", "PWD"} {
		t.Run(variable, func(t *testing.T) {
			h := quickTest(t)
			dir, _ := h.hungMount(false)
			h.withEnv(variable + "=" + dir)
			// The name mpirun makes stepwatch prepare for other nodes. A job id makes it read the stored budget.
			launcher := h.write("mpirun", "#!/usr/bin/env python\nimport stepwatch\nprint('started')\n")
			j := h.run(0, "--job-id", "again", launcher)
			equal(t, "the output", j.stdout.String(), "started\n")
		})
	}
}

func TestTermEndsARunWhoseFilesAllHang(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	dir, _ := h.hungMount(false)
	h.withEnv("XDG_STATE_HOME=" + dir)
	j := h.start(
		"--metrics-file", dir+"/metrics",
		"--progress-file", dir+"/log",
		"--checkpoint", dir+"/*.pt",
		"sh", "-c", "echo started; exec sleep 600")
	j.awaitOutput("started")
	j.signal(unix.SIGTERM)
	j.wantExit(143)
}

// keepers lists the keepers that were started in this home, and their children that have yet to exec. A keeper is
// the helper process that starts the job and is the ancestor of all its processes.
func (h *home) keepers() []proc.Process {
	return slices.DeleteFunc(h.processesWithHelpers(), func(p proc.Process) bool {
		return p.Name != proc.KeeperName && p.Name != "exe"
	})
}

func TestBlockedLaunchCanBeEnded(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		command string
		// keepers counts the keeper and, once the launch has come as far as the exec, the keeper's child.
		keepers int
		signal  unix.Signal
	}{
		"TERM during the exec":           {command: "./script", keepers: 2, signal: unix.SIGTERM},
		"KILL during the exec":           {command: "./script", keepers: 2, signal: unix.SIGKILL},
		"TERM during the search of PATH": {command: "train", keepers: 1, signal: unix.SIGTERM},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			dir, _ := h.hungMount(false)
			// stepwatch itself is found before the hung folder. The script's interpreter is in that folder.
			h.prependPath(dir).prependPath(stageDir + "/checked")
			h.write("script", "#!"+dir+"/python\n")
			j := h.start(c.command)
			eventually(t, "the launch to block", func() bool { return len(h.keepers()) == c.keepers })
			j.signal(c.signal)
			j.wantExit(128 + int(c.signal))
			eventually(t, "the keeper to go", func() bool { return len(h.keepers()) == 0 })
		})
	}
}
