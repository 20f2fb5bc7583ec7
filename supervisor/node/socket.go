package node

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/clients"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/supervisor/heartbeat"
)

// heartbeatName is the name of the heartbeat socket in the private folder.
const heartbeatName = "beat"

// openSocket makes the attempt's private folder, with the socket and the Python client in it, and tells
// the job where they are. Each attempt has its own, so nothing from an earlier one can reach it.
func (a *Attempt) openSocket(job *proc.Job) error {
	// If we run under another stepwatch, its socket must not get our job's heartbeats.
	job.Env = withVariable(job.Env, heartbeat.SocketVariable, "")
	folder, err := newPrivateFolder(a.config.Warn)
	if err != nil {
		return err
	}
	a.folder = folder
	job.Scratch = folder.outer
	if folder.hasPython {
		job.Env = withVariable(job.Env, "PYTHONPATH", a.pythonPath())
	}

	path := filepath.Join(folder.inner, heartbeatName)
	a.beats, err = heartbeat.Listen(path, identify)
	if err != nil {
		return err
	}
	folder.registerSocket(heartbeatName, a.beats.ServeAlso)
	// An error is ignored, since only a beat sent while the folder is missing needs the abstract address.
	a.abstract, _ = a.beats.ListenAbstract(path)
	job.Env = withVariable(job.Env, heartbeat.SocketVariable, path)
	job.Marker = heartbeat.SocketVariable + "=" + path
	return nil
}

// pythonPath puts our entries before the user's.
func (a *Attempt) pythonPath() string {
	// An outer stepwatch's hook would count everything a second time.
	outer := os.Getenv(heartbeat.SocketVariable)
	inherited := slices.DeleteFunc(filepath.SplitList(os.Getenv("PYTHONPATH")), func(path string) bool {
		return outer != "" && strings.HasPrefix(path, filepath.Dir(outer)+"/python")
	})
	return strings.Join(append(clients.PythonPath(a.folder.inner, a.config.Inject), inherited...), ":")
}

// identifying bounds the threads that hundreds of clients take when they connect at once.
var identifying = proc.NewGate()

func identify(pid int) (environment []string, ancestors []int) {
	identifying.Run(nil, func() {
		environment = proc.Environ(pid)
		ancestors = proc.Ancestors(pid)
	})
	secret.Process().LearnEnvironment(environment) // A wrapper script may have set secrets that we lack.
	return environment, ancestors
}

// Listen opens a socket that only this user can reach, and returns its path. It calls serve on a goroutine,
// and again with a new listener whenever the socket has been removed. Close closes the listeners.
func (a *Attempt) Listen(name string, serve func(*net.UnixListener)) (path string, err error) {
	if a.folder == nil {
		return "", errors.New("the attempt has no private folder")
	}
	err = guard.WithTimeout(folderPatience, os.ErrDeadlineExceeded, func() error { return a.folder.listen(name, serve) })
	if err != nil {
		return "", err
	}
	return filepath.Join(a.folder.inner, name), nil
}

func (a *Attempt) closeSocket() {
	if a.folder == nil {
		return
	}
	if a.abstract != nil {
		a.abstract.Close()
	}
	guard.WithTimeout(folderPatience, false, func() bool {
		a.folder.remove()
		if a.beats != nil {
			a.beats.Close()
		}
		return true
	})
}

// withVariable sets a variable in an environment, or removes it if value is empty.
func withVariable(environ []string, name, value string) []string {
	environ = slices.DeleteFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
	if value == "" {
		return environ
	}
	return append(environ, name+"="+value)
}

func variable(environ []string, name string) (value string, set bool) {
	for _, entry := range environ {
		if value, set = strings.CutPrefix(entry, name+"="); set {
			return value, true
		}
	}
	return "", false
}

func (a *Attempt) clients() []heartbeat.Client {
	if a.beats == nil {
		return nil
	}
	return a.beats.Clients()
}
