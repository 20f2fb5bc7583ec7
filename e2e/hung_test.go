package e2e

import (
	"os"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

func TestJobStartsWithAHungFileSystem(t *testing.T) {
	t.Parallel()
	for _, variable := range []string{"XDG_STATE_HOME", "TMPDIR", "PWD"} {
		t.Run(variable, func(t *testing.T) {
			h := quickTest(t)
			dir, _ := h.hungMount(false)
			h.withEnv(variable + "=" + dir)
			// A launcher's name makes stepwatch prepare for agents, and a job id makes it read the stored budget.
			launcher := h.write("mpirun", "#!/usr/bin/env python\nimport stepwatch\nprint('started')\n")
			j := h.run(0, "--job-id", "again", launcher)
			equal(t, "the output", j.stdout.String(), "started\n")
		})
	}
}

func TestTermEndsARunWhoseFilesAllHang(t *testing.T) {
	h := quickTest(t)
	dir, _ := h.hungMount(false)
	h.withEnv("XDG_STATE_HOME=" + dir)
	j := h.start("--metrics-file", dir+"/metrics", "--progress-file", dir+"/log", "--checkpoint", dir+"/*.pt", "sh", "-c", "echo started; exec sleep 600")
	j.awaitOutput("started")
	j.signal(unix.SIGTERM)
	j.wantExit(143)
}

// keepers lists the keepers that were started in this home, and the children in them that have yet to exec.
func (h *home) keepers() (found []proc.Process) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		p, err := proc.Find(pid)
		if err == nil && (p.Name == proc.KeeperName || p.Name == "exe") && slices.Contains(proc.Environ(pid), "HOME="+h.dir) {
			found = append(found, p)
		}
	}
	return found
}

func TestBlockedLaunchCanBeEnded(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		command   string
		processes int
		signal    unix.Signal
	}{
		"TERM during the exec":           {"./script", 2, unix.SIGTERM},
		"KILL during the exec":           {"./script", 2, unix.SIGKILL},
		"TERM during the search of PATH": {"train", 1, unix.SIGTERM},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			dir, _ := h.hungMount(false)
			h.prependPath(dir).prependPath(stageDir + "/checked")
			h.write("script", "#!"+dir+"/python\n")
			j := h.start(c.command)
			eventually(t, "the launch to block", func() bool { return len(h.keepers()) == c.processes })
			j.signal(c.signal)
			j.wantExit(128 + int(c.signal))
			eventually(t, "the keeper to go", func() bool { return len(h.keepers()) == 0 })
		})
	}
}
