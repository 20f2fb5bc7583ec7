package node

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/clients"
	"stepwatch/internal/guard"
)

const (
	// folderPrefix begins with a dot, so that "rm -rf /dev/shm/*" leaves the folder alone.
	folderPrefix = ".stepwatch-"
	// maxParentLength leaves room for two folders and a name in the 107 bytes of a socket's path.
	maxParentLength = 60
	// folderTimeout bounds each wait for the file system that holds the folder.
	folderTimeout = 5 * time.Second
	// restorePeriod is the interval between checks for files that are missing from the folder.
	restorePeriod = time.Second
	// recheckPeriod replaces restorePeriod once some files are missing.
	recheckPeriod = 100 * time.Millisecond
	// abandonedAfter is the least age of a folder that is taken for the leftover of a killed stepwatch.
	abandonedAfter = time.Minute
)

// privateFolder holds an attempt's sockets and its Python client, and restores whatever is removed.
type privateFolder struct {
	// outer is the folder that other users can see.
	outer string
	// inner is the only entry of outer, and holds everything. The name of inner is random, and hidden from other users.
	// Launchers carry PYTHONPATH to other nodes, where a user who knew the path could create that path and have the job
	// import their code.
	inner string
	// pythonFiles names the files of the Python client. It is empty if they could not be written.
	pythonFiles []string

	// mu guards the fields below. It is held during calls into the file system, so the event loop never takes it.
	mu sync.Mutex
	// removed means that remove has been called, so nothing is restored any more.
	removed bool
	// lock is outer, opened with a lock that tells cleaners to keep off.
	lock *os.File
	// servers has the function that serves each socket, by the socket's name.
	servers map[string]func(*net.UnixListener)
	// listeners has the current listener of each socket that the folder has opened, by name.
	listeners map[string]*net.UnixListener
}

func (f *privateFolder) hasPython() bool { return len(f.pythonFiles) > 0 }

// folderParents lists the places for a private folder, the best first. /dev/shm cannot hang and is not cleaned by age.
// tempDir, which is TMPDIR, comes last, because jobs empty it. $XDG_RUNTIME_DIR is no candidate: it goes away at
// logout, and jobs run under nohup.
func folderParents(tempDir string) []string {
	tempDir = filepath.Clean(tempDir)
	parents := withoutParent([]string{sharedMemoryDir, "/tmp", "/var/tmp"}, tempDir)
	fitsInPythonPath := filepath.IsAbs(tempDir) && !strings.Contains(tempDir, ":")
	if fitsInPythonPath && len(tempDir) <= maxParentLength {
		parents = append(parents, tempDir)
	}
	return parents
}

func withoutParent(parents []string, unwanted string) []string {
	return slices.DeleteFunc(slices.Clone(parents), func(parent string) bool { return parent == unwanted })
}

// newPrivateFolder makes the folder in the first of the parents that works. Where no file can be written, as under
// "ulimit -f 0", the folder has sockets only.
func newPrivateFolder(parents, pythonFiles []string, warn func(error)) (*privateFolder, error) {
	var firstProblem error
	for _, files := range [][]string{pythonFiles, nil} {
		for _, parent := range parents {
			folder, err := createFolderInTime(parent, files)
			if err != nil {
				firstProblem = cmp.Or(firstProblem, err)
				if errors.Is(err, os.ErrDeadlineExceeded) { // The second round must not wait for this parent again.
					parents = withoutParent(parents, parent)
				}
				continue
			}
			if files == nil {
				warn(fmt.Errorf("warning: %w; Python runs without the hook and the stepwatch package", firstProblem))
			}
			guard.Go("restoring the heartbeat socket", func() { folder.restoreUntilRemoved(warn) })
			return folder, nil
		}
	}
	return nil, fmt.Errorf("cannot make a folder for the heartbeat socket: %w", firstProblem)
}

// createFolderInTime is createFolder with a deadline. A folder that comes too late is removed.
func createFolderInTime(parent string, pythonFiles []string) (*privateFolder, error) {
	type result struct {
		folder *privateFolder
		err    error
	}
	results := make(chan result, 1)
	guard.Go("making the private folder", func() {
		folder, err := createFolder(parent, pythonFiles)
		results <- result{folder, err}
	})
	select {
	case r := <-results:
		return r.folder, r.err
	case <-time.After(folderTimeout):
	}
	go func() {
		late := <-results
		if late.err == nil {
			late.folder.remove()
		}
	}()
	return nil, fmt.Errorf("%s does not answer: %w", parent, os.ErrDeadlineExceeded)
}

func createFolder(parent string, pythonFiles []string) (*privateFolder, error) {
	if parent == sharedMemoryDir {
		removeAbandoned(parent)
	}
	outer, err := os.MkdirTemp(parent, folderPrefix)
	if err != nil {
		return nil, err
	}
	f := &privateFolder{
		outer:       outer,
		inner:       filepath.Join(outer, rand.Text()[:16]),
		pythonFiles: pythonFiles,
		servers:     map[string]func(*net.UnixListener){},
		listeners:   map[string]*net.UnixListener{},
	}
	err = f.createMissing()
	if err != nil {
		f.remove()
		return nil, err
	}
	return f, nil
}

// removeAbandoned removes the folders of this user's runs that were killed together with their keepers.
// Nothing else would free the memory of those folders. The folder of a live run is locked.
func removeAbandoned(parent string) {
	paths, _ := filepath.Glob(filepath.Join(parent, folderPrefix+"*"))
	for _, path := range paths {
		dir, err := openOwnFolder(path)
		if err != nil {
			continue
		}
		info, err := dir.Stat()
		isOld := err == nil && time.Since(info.ModTime()) > abandonedAfter
		if isOld && unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			_ = os.RemoveAll(path)
		}
		dir.Close()
	}
}

// openOwnFolder refuses a link, and a folder that another user has made under the same name.
func openOwnFolder(path string) (*os.File, error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	err = unix.Fstat(int(dir.Fd()), &stat)
	if err != nil || int(stat.Uid) != os.Geteuid() {
		dir.Close()
		return nil, fmt.Errorf("%s belongs to another user", path)
	}
	return dir, nil
}

// createMissing makes whatever is missing of the folders, the Python client and the sockets.
func (f *privateFolder) createMissing() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.removed {
		return nil
	}
	err := os.Mkdir(f.outer, 0o700)
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	lock, err := openOwnFolder(f.outer)
	if err != nil {
		return err
	}
	// Both systemd-tmpfiles and removeAbandoned leave a locked folder alone.
	_ = unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB)
	f.lock.Close()
	f.lock = lock

	err = os.MkdirAll(f.inner, 0o700)
	if err != nil {
		return err
	}
	err = clients.InstallPython(f.inner, f.pythonFiles)
	for name, serve := range f.servers {
		if f.lacks(name) {
			err = errors.Join(err, f.bind(name, serve))
		}
	}
	return err
}

func (f *privateFolder) lacks(name string) bool {
	_, err := os.Lstat(filepath.Join(f.inner, name))
	return errors.Is(err, fs.ErrNotExist)
}

// listen opens a socket in the folder, and calls serve on a goroutine. If the folder has just been
// removed, opening the socket is left to restoreUntilRemoved.
func (f *privateFolder) listen(name string, serve func(*net.UnixListener)) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.removed {
		return nil
	}
	f.servers[name] = serve
	err := f.bind(name, serve)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// bind opens a socket in the folder, replacing any earlier listener of that name. The caller must hold
// f.mu.
func (f *privateFolder) bind(name string, serve func(*net.UnixListener)) error {
	path := filepath.Join(f.inner, name)
	if f.listeners[name] != nil {
		_ = os.Remove(path) // If the earlier socket is still there after this, ListenUnix says so.
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return err
	}
	listener.SetUnlinkOnClose(false) // By the time of the close, the path may belong to the next listener.
	if f.listeners[name] != nil {
		f.listeners[name].Close()
	}
	f.listeners[name] = listener
	guard.Go("serving a socket", func() { serve(listener) })
	return nil
}

// registerSocket registers a socket that was opened elsewhere. If the socket is removed, restoreUntilRemoved opens the
// socket again and calls serve.
func (f *privateFolder) registerSocket(name string, serve func(*net.UnixListener)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.servers[name] = serve
}

// missing lists the files that should be in the folder and are not. removed means that remove has been called.
func (f *privateFolder) missing() (names []string, removed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	names = append(slices.Sorted(maps.Keys(f.servers)), f.pythonFiles...)
	return slices.DeleteFunc(names, func(name string) bool { return !f.lacks(name) }), f.removed
}

// restoreUntilRemoved restores the folder until remove is called. It acts only once two checks agree, because a
// file that came back in the middle of an "rm -rf" would make that command fail.
func (f *privateFolder) restoreUntilRemoved(warn func(error)) {
	var missingBefore []string
	warned := false
	for {
		if len(missingBefore) > 0 {
			time.Sleep(recheckPeriod)
		} else {
			time.Sleep(restorePeriod)
		}
		missing, removed := f.missing()
		if removed {
			return
		}
		if len(missing) > 0 && slices.Equal(missing, missingBefore) {
			err := f.createMissing()
			if err != nil && !warned {
				const message = "warning: the folder of the heartbeat socket was removed, and cannot be restored: %w"
				warn(fmt.Errorf(message, err))
				warned = true
			}
			missing = nil
		}
		missingBefore = missing
	}
}

// remove closes the listeners, and removes the folder for good.
func (f *privateFolder) remove() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.removed = true
	for _, listener := range f.listeners {
		listener.Close()
	}
	_ = os.RemoveAll(f.outer)
	f.lock.Close()
}
