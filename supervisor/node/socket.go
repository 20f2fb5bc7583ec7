package node

import (
	"errors"
	"net"
	"os"
	"path/filepath"

	"stepwatch/clients"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/supervisor/heartbeat"
)

// openSocket makes the attempt's private folder, with the heartbeat socket and the Python client in it, and tells the
// job where they are. Each attempt has its own folder, so no process of an earlier attempt can reach the socket.
func (a *Attempt) openSocket(job *proc.Job) error {
	// Under another stepwatch, that stepwatch's socket must not get this job's heartbeats.
	job.Env = withoutVariable(job.Env, heartbeat.SocketVariable)
	job.Env = withoutVariable(job.Env, hookVariable)
	var err error
	pythonFiles := clients.PythonFiles(a.config.StandbyAddress != "")
	a.folder, err = newPrivateFolder(folderParents(os.TempDir()), pythonFiles, a.config.Warn)
	if err != nil {
		return err
	}
	job.TempDir = a.folder.outer
	if a.folder.hasPython() {
		a.offerPythonClient(job)
	}

	a.beats, err = listenForHeartbeats(a.folder)
	if err != nil {
		return err
	}
	job.Env = withVariable(job.Env, heartbeat.SocketVariable, a.beats.path)
	job.Marker = heartbeat.SocketVariable + "=" + a.beats.path
	return nil
}

// Listen opens a further socket that only this user can reach, and returns its path. It calls serve on a goroutine,
// and again with a new listener whenever the socket has been removed. Close closes the listeners.
func (a *Attempt) Listen(name string, serve func(*net.UnixListener)) (path string, err error) {
	if a.folder == nil {
		return "", errors.New("the attempt has no private folder")
	}
	err = guard.WithTimeout(folderTimeout, os.ErrDeadlineExceeded, func() error { return a.folder.listen(name, serve) })
	if err != nil {
		return "", err
	}
	return filepath.Join(a.folder.inner, name), nil
}

// closeSocket closes the heartbeat socket, and removes the private folder.
func (a *Attempt) closeSocket() {
	if a.folder == nil {
		return
	}
	a.beats.closeAbstractAddress() // This needs no file system, so it must not wait for one.
	guard.WithTimeout(folderTimeout, false, func() bool {
		a.folder.remove()
		a.beats.close()
		return true
	})
}
