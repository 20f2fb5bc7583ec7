package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/record"
)

// These tests are about the temporary folder in which stepwatch keeps its sockets and its Python hook.

// printsFolderAndWaits is a script that prints the temporary folder, and runs until the file "done" exists.
const printsFolderAndWaits = `
echo "folder ${STEPWATCH_SOCKET%/*/*}"
until [ -e done ]; do sleep 0.1; done`

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// lastStep returns the last step of the latest run, which must have had one attempt.
func (h *home) lastStep() int64 {
	h.t.Helper()
	attempts := h.latestRun().Attempts
	if len(attempts) != 1 || attempts[0].LastStep == nil {
		h.t.Fatalf("the attempts are %+v, want one with a step", attempts)
	}
	return *attempts[0].LastStep
}

func TestEmptyingTempDirLosesNothing(t *testing.T) {
	t.Parallel()
	for name, beat := range map[string]string{
		"shell":  `stepwatch beat --step 7`,
		"Python": `python -c 'import stepwatch; stepwatch.beat(7)'`,
		"a client of the protocol": `python -I -c '
import os, socket
client = socket.socket(socket.AF_UNIX)
client.connect(os.environ["STEPWATCH_SOCKET"])
client.sendall(b"hello 1\nstep 7\n")'`,
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.withEnv("TMPDIR="+h.path("tmp")).shell(0, `mkdir "$TMPDIR"`)
			h.run(0, "sh", "-ec", `rm -r "$TMPDIR"; `+beat)
			equal(t, "the last step", h.lastStep(), 7)
		})
	}
}

// The removal is repeated because it fails if the supervisor creates a socket in the folder at the same moment.
func TestShellBeatArrivesRightAfterTheFolderIsRemoved(t *testing.T) {
	h := quickTest(t)
	h.run(0, "sh", "-ec", `
		until rm -rf "${STEPWATCH_SOCKET%/*/*}"; do :; done
		stepwatch beat --step 7
		until [ -S "$STEPWATCH_SOCKET" ]; do sleep 0.1; done`)
	equal(t, "the last step", h.lastStep(), 7)
}

// The folder is removed twice: first before the job imports the hook and beats, and then before a restart request.
func TestRemovedFolderIsRestored(t *testing.T) {
	h := quickTest(t)
	j := h.start("sh", "-ec", `
		[ $STEPWATCH_ATTEMPT = 1 ] || exit 0
		`+printsFolderAndWaits+`
		python -c 'import sys, stepwatch; stepwatch.beat(7); assert "_stepwatch_imports" in sys.modules'
		sleep 600`)
	folder := j.awaitOutput(`folder (\S+)\n`)
	h.awaitLaunch()
	must(t, os.RemoveAll(folder))
	eventually(t, "the heartbeat socket and the control socket", func() bool {
		paths, _ := filepath.Glob(folder + "/*/[bc]*")
		return len(paths) == 2
	})
	h.write("done", "")
	eventually(t, "the step in a dump", func() bool {
		return decodeStdout[record.Incident](h.run(0, "dump", "--json")).Step != nil
	})
	must(t, os.RemoveAll(folder))
	matches(t, h.run(125, "restart", "").stderr.String(), `the name of the run is empty`)
	matches(t, h.run(0, "restart").stderr.String(), `^stepwatch: restarting your latest run, `)
	j.wantExit(0)
	equal(t, "the step", *h.onlyIncident().Step, 7)
	equal(t, "whether the folder is left", exists(folder), false)
}

func TestFolderOfAnotherUserIsNotRestoredInto(t *testing.T) {
	h := quickTest(t)
	needRoot(t)
	j := h.start("sh", "-c", printsFolderAndWaits)
	folder := j.awaitOutput(`folder (\S+)\n`)
	h.awaitLaunch()
	// A folder of root's takes the place of stepwatch's in one step, so that stepwatch cannot restore its own first.
	foreign := folder + "-foreign"
	must(t, os.Mkdir(foreign, 0o777))
	must(t, os.Chmod(foreign, 0o777))
	t.Cleanup(func() {
		_ = os.RemoveAll(foreign)
		_ = os.RemoveAll(folder)
	})
	must(t, unix.Renameat2(unix.AT_FDCWD, foreign, unix.AT_FDCWD, folder, unix.RENAME_EXCHANGE))
	j.awaitOutput(`cannot be restored: .* belongs to another user`)
	entries, err := os.ReadDir(folder)
	must(t, err)
	equal(t, "the number of files in the other user's folder", len(entries), 0)
	h.write("done", "")
	j.wantExit(0)
}

func TestFolderGoesWhenWeAreKilled(t *testing.T) {
	h := quickTest(t)
	j := h.start("sh", "-c", printsFolderAndWaits)
	folder := j.awaitOutput(`folder (\S+)\n`)
	j.signal(unix.SIGKILL)
	eventually(t, "the folder to go", func() bool { return !exists(folder) && len(h.processes()) == 0 })
}

// A new run clears the old folders that no stepwatch uses. The unchanged time shows that the folder in use was
// spared, and not removed and then restored.
func TestOnlyAbandonedFoldersAreCleared(t *testing.T) {
	h := quickTest(t)
	j := h.start("sh", "-c", printsFolderAndWaits)
	inUse := j.awaitOutput(`folder (\S+)\n`)
	need(t, strings.HasPrefix(inUse, "/dev/shm/"), "a writable /dev/shm")
	abandoned := inUse + "-abandoned"
	h.shell(0, "mkdir -p "+abandoned+"/python")
	yesterday := time.Now().Add(-24 * time.Hour)
	must(t, os.Chtimes(abandoned, yesterday, yesterday))
	must(t, os.Chtimes(inUse, yesterday, yesterday))
	h.run(0, "true")
	equal(t, "whether the abandoned folder is left", exists(abandoned), false)
	info, err := os.Stat(inUse)
	must(t, err)
	equal(t, "the time of the folder in use", info.ModTime().Unix(), yesterday.Unix())
	h.write("done", "")
	j.wantExit(0)
}
