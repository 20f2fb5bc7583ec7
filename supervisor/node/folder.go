package node

import (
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
	// folderPatience is how long we wait for the file system that holds the folder.
	folderPatience = 5 * time.Second
	// restorePeriod is the interval between checks for files missing from the folder, and confirmPause
	// the interval once some are missing.
	restorePeriod = time.Second
	confirmPause  = 100 * time.Millisecond
	// abandonedAfter is the least age of a folder that is taken for the leftover of a killed stepwatch.
	abandonedAfter = time.Minute
)

// privateFolder holds an attempt's sockets and its Python client, and restores whatever is removed.
type privateFolder struct {
	// inner is the only entry of outer, and holds everything. The name of inner is random, and hidden from
	// other users. Launchers carry PYTHONPATH to other nodes, where a user who knew the path could create
	// it and have the job import their code.
	outer, inner string
	hasPython    bool

	// mu guards the rest. It is held during calls into the file system, so the event loop never takes it.
	mu        sync.Mutex
	removed   bool
	lock      *os.File                           // outer, with a lock that tells cleaners to keep off
	sockets   map[string]func(*net.UnixListener) // the server of each socket, by name
	listeners map[string]*net.UnixListener
}

// folderParents lists the places for a private folder, the best first. /dev/shm cannot hang and is not
// cleaned by age. TMPDIR comes last, because jobs empty it. $XDG_RUNTIME_DIR is no candidate: it goes
// away at logout, and jobs run under nohup.
func folderParents() []string {
	tempDir := filepath.Clean(os.TempDir())
	parents := slices.DeleteFunc([]string{filepath.Clean(sharedMemory), "/tmp", "/var/tmp"}, func(parent string) bool { return parent == tempDir })
	if filepath.IsAbs(tempDir) && len(tempDir) <= maxParentLength && !strings.Contains(tempDir, ":") {
		parents = append(parents, tempDir)
	}
	return parents
}

// newPrivateFolder makes the folder in the first place that works. Where no file can be written, as under
// "ulimit -f 0", the folder has sockets only.
func newPrivateFolder(warn func(error)) (*privateFolder, error) {
	var firstProblem error
	parents := folderParents()
	for _, withPython := range []bool{true, false} {
		for _, parent := range slices.Clone(parents) {
			folder, err := createInTime(parent, withPython)
			if err == nil {
				if !withPython {
					warn(fmt.Errorf("warning: %w; Python runs without the hook and the stepwatch package", firstProblem))
				}
				guard.Go("restoring the heartbeat socket", func() { folder.restoreUntilRemoved(warn) })
				return folder, nil
			}
			if firstProblem == nil {
				firstProblem = err
			}
			if errors.Is(err, os.ErrDeadlineExceeded) {
				parents = slices.DeleteFunc(parents, func(other string) bool { return other == parent })
			}
		}
	}
	return nil, fmt.Errorf("cannot make a folder for the heartbeat socket: %w", firstProblem)
}

// createInTime is createFolder with a deadline. A folder that comes too late is removed.
func createInTime(parent string, withPython bool) (*privateFolder, error) {
	type result struct {
		folder *privateFolder
		err    error
	}
	results := make(chan result, 1)
	guard.Go("making the private folder", func() {
		folder, err := createFolder(parent, withPython)
		results <- result{folder, err}
	})
	select {
	case r := <-results:
		return r.folder, r.err
	case <-time.After(folderPatience):
	}
	go func() {
		late := <-results
		if late.err == nil {
			late.folder.remove()
		}
	}()
	return nil, fmt.Errorf("%s does not answer: %w", parent, os.ErrDeadlineExceeded)
}

func createFolder(parent string, withPython bool) (*privateFolder, error) {
	if parent == filepath.Clean(sharedMemory) {
		removeAbandoned(parent)
	}
	outer, err := os.MkdirTemp(parent, folderPrefix)
	if err != nil {
		return nil, err
	}
	f := &privateFolder{
		outer: outer, inner: filepath.Join(outer, rand.Text()[:16]), hasPython: withPython,
		sockets: map[string]func(*net.UnixListener){}, listeners: map[string]*net.UnixListener{},
	}
	err = f.fill()
	if err != nil {
		f.remove()
		return nil, err
	}
	return f, nil
}

// removeAbandoned removes the folders of this user's runs that were killed together with their keepers.
// Nothing else would free their memory.
func removeAbandoned(parent string) {
	paths, _ := filepath.Glob(filepath.Join(parent, folderPrefix+"*"))
	for _, path := range paths {
		dir, err := openOwnFolder(path)
		if err != nil {
			continue
		}
		info, err := dir.Stat()
		if err == nil && time.Since(info.ModTime()) > abandonedAfter && unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			_ = os.RemoveAll(path)
		}
		dir.Close()
	}
}

// openOwnFolder refuses a link, and a folder that another user has made under our name.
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

// fill makes whatever is missing of the folders, the Python client and the sockets.
func (f *privateFolder) fill() error {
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
	_ = unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB) // systemd-tmpfiles and removeAbandoned respect this
	f.lock.Close()
	f.lock = lock

	err = os.MkdirAll(f.inner, 0o700)
	if err != nil {
		return err
	}
	if f.hasPython {
		err = clients.InstallPython(f.inner)
	}
	for name, serve := range f.sockets {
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
	f.sockets[name] = serve
	err := f.bind(name, serve)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// bind opens a socket in the folder, replacing any earlier listener of that name. The caller must hold
// f.mu.
func (f *privateFolder) bind(name string, serve func(*net.UnixListener)) error {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(f.inner, name), Net: "unix"})
	if err != nil {
		return err
	}
	listener.SetUnlinkOnClose(false) // by then the path may belong to the next listener
	if f.listeners[name] != nil {
		f.listeners[name].Close()
	}
	f.listeners[name] = listener
	guard.Go("serving a socket", func() { serve(listener) })
	return nil
}

// registerSocket registers a socket that was opened elsewhere. If the socket is removed, restoreUntilRemoved opens it
// again and calls serve.
func (f *privateFolder) registerSocket(name string, serve func(*net.UnixListener)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sockets[name] = serve
}

// missing lists the files that should be there and are not, unless the folder has been given up.
func (f *privateFolder) missing() (names []string, removed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	names = slices.Sorted(maps.Keys(f.sockets))
	if f.hasPython {
		names = append(names, clients.PythonFiles()...)
	}
	return slices.DeleteFunc(names, func(name string) bool { return !f.lacks(name) }), f.removed
}

// restoreUntilRemoved restores the folder until remove is called. It acts only once two checks agree, because a
// file that came back in the middle of an "rm -rf" would make that command fail.
func (f *privateFolder) restoreUntilRemoved(warn func(error)) {
	var before []string
	warned := false
	for {
		if len(before) > 0 {
			time.Sleep(confirmPause)
		} else {
			time.Sleep(restorePeriod)
		}
		missing, removed := f.missing()
		if removed {
			return
		}
		if len(missing) > 0 && slices.Equal(missing, before) {
			err := f.fill()
			if err != nil && !warned {
				warn(fmt.Errorf("warning: the folder of the heartbeat socket was removed, and cannot be restored: %w", err))
				warned = true
			}
			missing = nil
		}
		before = missing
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
