package node

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/clients"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/proc"
)

// maxTempDir leaves room for two folders and a name in the 107 bytes of a socket's path.
const maxTempDir = 60

// openSocket makes the attempt's private folder, with the socket and the Python client in it, and tells
// the job where they are. Each attempt has its own, so nothing from an earlier one can reach it.
func (a *Attempt) openSocket(job *proc.Job) error {
	// If we run under another stepwatch, its socket must not get our job's heartbeats.
	job.Env = withVariable(job.Env, heartbeat.SocketVariable, "")
	var paths []string
	var err error
	// $XDG_RUNTIME_DIR is no candidate: it goes away at logout, and jobs run under nohup.
	for _, parent := range []string{os.TempDir(), "/tmp", "/dev/shm", "/var/tmp"} {
		if !filepath.IsAbs(parent) || len(parent) > maxTempDir || strings.Contains(parent, ":") {
			continue
		}
		if paths, err = a.furnish(parent); err == nil {
			break
		}
	}
	if err != nil {
		return err
	}
	// An outer stepwatch's hook would count everything a second time.
	outer := os.Getenv(heartbeat.SocketVariable)
	paths = append(paths, slices.DeleteFunc(filepath.SplitList(os.Getenv("PYTHONPATH")), func(path string) bool {
		return outer != "" && strings.HasPrefix(path, filepath.Dir(outer)+"/python")
	})...)
	job.Env = withVariable(job.Env, "PYTHONPATH", strings.Join(paths, ":"))
	job.Env = withVariable(job.Env, heartbeat.SocketVariable, a.Socket("beat"))
	job.Scratch, job.Marker = a.scratch, heartbeat.SocketVariable+"="+a.Socket("beat")
	return nil
}

func (a *Attempt) furnish(parent string) (pythonPath []string, err error) {
	scratch, err := os.MkdirTemp(parent, "stepwatch-")
	if err != nil {
		return nil, fmt.Errorf("cannot make a folder for the heartbeat socket: %w", err)
	}
	// Launchers carry PYTHONPATH to other nodes, where anyone could create a path whose name they can list here.
	dir := filepath.Join(scratch, rand.Text()[:16])
	if pythonPath, err = clients.InstallPython(dir, a.config.Inject); err == nil {
		a.beats, err = heartbeat.Listen(filepath.Join(dir, "beat"), func(pid int) ([]string, []int) {
			return proc.Environ(pid), proc.Ancestors(pid)
		})
	}
	if err != nil {
		_ = os.RemoveAll(scratch)
		return nil, err
	}
	a.scratch, a.private = scratch, dir
	return pythonPath, nil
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
