package node

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/clients"
)

var pythonFiles = clients.PythonFiles(false)

// shortTempDir is like t.TempDir, whose path can be too long for a socket.
func shortTempDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("/tmp", "")
	failOnError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func failOnError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pathExists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func TestFolderParents(t *testing.T) {
	const usual = "/dev/shm /tmp /var/tmp"
	for _, test := range []struct{ tempDir, want string }{
		{"/scratch/", usual + " /scratch"},
		{"/tmp", "/dev/shm /var/tmp /tmp"},
		{"relative", usual},
		{"/a:b", usual},
		{"/" + strings.Repeat("x", maxParentLength), usual},
	} {
		if got := strings.Join(folderParents(test.tempDir), " "); got != test.want {
			t.Errorf("with TMPDIR=%s the parents are %s", test.tempDir, got)
		}
	}
}

// The sleeps in this test pass at once, on the fake clock of synctest.
func TestFolderIsRestoredUntilItIsRemoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		parent := shortTempDir(t)
		parents := []string{filepath.Join(parent, "missing"), parent}
		folder, err := newPrivateFolder(parents, pythonFiles, func(err error) { t.Error(err) })
		failOnError(t, err)
		listeners := make(chan *net.UnixListener, 2)
		failOnError(t, folder.listen("socket", func(listener *net.UnixListener) { listeners <- listener }))

		failOnError(t, os.RemoveAll(folder.outer))
		time.Sleep(restorePeriod + recheckPeriod/2)
		if pathExists(folder.outer) {
			t.Error("the folder came back after one check, which may be in the middle of an rm -rf")
		}
		time.Sleep(recheckPeriod)
		if missing, _ := folder.missing(); len(missing) > 0 {
			t.Errorf("%v are still missing", missing)
		}
		if len(listeners) != 2 {
			t.Errorf("the socket was served %d times", len(listeners))
		}
		info, err := os.Stat(folder.outer)
		if err != nil || info.Mode().Perm() != 0o700 {
			t.Errorf("the restored folder is not private: %v, %v", info, err)
		}

		folder.remove()
		time.Sleep(2 * restorePeriod)
		if pathExists(folder.outer) {
			t.Error("the folder is there after remove")
		}
	})
}

// An agent opens its control socket each time that it loses its leader.
func TestASecondListenerReplacesTheFirst(t *testing.T) {
	folder, err := newPrivateFolder([]string{shortTempDir(t)}, pythonFiles, func(err error) { t.Error(err) })
	failOnError(t, err)
	defer folder.remove()
	failOnError(t, folder.listen("socket", func(*net.UnixListener) {}))
	accepted := make(chan error)
	failOnError(t, folder.listen("socket", func(listener *net.UnixListener) {
		conn, err := listener.Accept()
		if err == nil {
			conn.Close()
		}
		accepted <- err
	}))

	conn, err := net.Dial("unix", filepath.Join(folder.inner, "socket"))
	failOnError(t, err)
	defer conn.Close()
	failOnError(t, <-accepted)
}

func TestNoParentForTheFolderWorks(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	_, err := newPrivateFolder([]string{missing, missing + "2"}, pythonFiles, func(err error) { t.Error(err) })
	if err == nil || !strings.Contains(err.Error(), missing) || strings.Contains(err.Error(), missing+"2") {
		t.Errorf("the error does not name the first parent: %v", err)
	}
}

func TestFolderIsNotRestoredThroughALink(t *testing.T) {
	folder, err := createFolder(shortTempDir(t), pythonFiles)
	failOnError(t, err)
	defer folder.remove()
	elsewhere := t.TempDir()
	failOnError(t, os.RemoveAll(folder.outer))
	failOnError(t, os.Symlink(elsewhere, folder.outer))
	err = folder.createMissing()
	if written, _ := os.ReadDir(elsewhere); err == nil || len(written) > 0 {
		t.Errorf("the error is %v, and %v were written", err, written)
	}
}

func TestOnlyAbandonedFoldersAreRemoved(t *testing.T) {
	parent := shortTempDir(t)
	live, err := createFolder(parent, nil)
	failOnError(t, err)
	defer live.remove()
	abandoned := filepath.Join(parent, folderPrefix+"abandoned")
	young := filepath.Join(parent, folderPrefix+"young")
	unrelated := filepath.Join(parent, "data")
	for _, path := range []string{abandoned, young, unrelated} {
		failOnError(t, os.Mkdir(path, 0o700))
	}
	longAgo := time.Now().Add(-2 * abandonedAfter)
	for _, path := range []string{live.outer, abandoned, unrelated} {
		failOnError(t, os.Chtimes(path, longAgo, longAgo))
	}

	removeAbandoned(parent)
	removed := slices.DeleteFunc([]string{live.outer, abandoned, young, unrelated}, pathExists)
	if !slices.Equal(removed, []string{abandoned}) {
		t.Errorf("%v were removed", removed)
	}
}
