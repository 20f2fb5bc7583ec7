package inspect

import (
	"bytes"
	"context"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"

	"stepwatch/internal/envlist"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/launcher"
	"stepwatch/probes/host"
	"stepwatch/probes/nccl"
)

// maxSettingsProcesses bounds the processes whose settings are read at one time.
const maxSettingsProcesses = 256

// ProcessSettings is what decides which links a process can use.
type ProcessSettings struct {
	// RankInfo has the process's rank, as its launcher has set it.
	RankInfo launcher.RankInfo
	// HasCUDA means that the process has loaded the driver.
	HasCUDA bool
	// NCCL has the variables of the process, and those of the nccl.conf files that the process sees.
	NCCL nccl.Settings
	// UCXDevices is UCX_NET_DEVICES, by which MPI picks its ports.
	UCXDevices string
}

// settingsRequest names a process for the child.
type settingsRequest struct {
	PID int
	// MemoryFD is the child's descriptor for the memory of the process, or 0.
	MemoryFD int
}

// Settings reads the settings of processes, in their order, and leaves out the processes that have ended. It returns
// nothing if the time runs out, which happens when a home folder is stalled.
func (in *Inspector) Settings(ctx context.Context, processes []proc.Process) []ProcessSettings {
	processes = processes[:min(len(processes), maxSettingsProcesses)]
	child := proc.Helper{Name: hostRole}
	memory := in.passMemory(ctx, &child, processes)
	defer closeFiles(child.Files)
	requests := make([]settingsRequest, len(processes))
	for i, process := range processes {
		requests[i] = settingsRequest{PID: process.PID, MemoryFD: memory[i].fd}
	}
	replies, _ := callChild[[]ProcessSettings](ctx, child, hostRequest{Settings: requests})
	return slices.Concat(replies...)
}

// settingsReader is the child's half of Settings. It reads each file once for all processes.
type settingsReader struct {
	environReader host.EnvironReader
	// accountHome is our home folder according to the user database, which may differ from $HOME.
	accountHome string
	// configs has the content of each nccl.conf that was read.
	configs map[configKey][]byte
}

// configKey identifies a file. The same path can mean another file in another mount namespace.
type configKey struct {
	mountNamespace string
	path           string
}

func readSettings(requests []settingsRequest) (all []ProcessSettings) {
	reader := settingsReader{configs: map[configKey][]byte{}}
	if account, err := user.LookupId(strconv.Itoa(os.Getuid())); err == nil {
		reader.accountHome = account.HomeDir
	}
	for _, request := range requests {
		if settings, alive := reader.read(request); alive {
			all = append(all, settings)
		}
	}
	return all
}

func (r *settingsReader) read(request settingsRequest) (settings ProcessSettings, alive bool) {
	process := procfs.Process(request.PID)
	maps := process.Maps()
	var environ []string
	if request.MemoryFD != 0 {
		memory := os.NewFile(uintptr(request.MemoryFD), "memory")
		defer memory.Close()
		_ = guard.Catch("reading an environment", func() { environ, _ = r.environReader.Read(process, maps, memory) })
	}
	if len(environ) == 0 {
		environ = process.Environ()
	}
	settings = ProcessSettings{
		RankInfo:   launcher.RankInfoOf(environ),
		HasCUDA:    maps.HasCUDADriver(),
		NCCL:       nccl.SettingsOf(environ),
		UCXDevices: envlist.Get(environ, "UCX_NET_DEVICES"),
	}
	for _, path := range settings.NCCL.ConfigFiles(envlist.Get(environ, "HOME"), r.accountHome) {
		content, alive := r.readConfig(process, path)
		if !alive {
			return settings, false
		}
		settings.NCCL.AddConfig(bytes.NewReader(content))
	}
	return settings, len(environ) > 0
}

// readConfig returns a file as a process sees it, which may be from inside a container. A missing file is empty.
func (r *settingsReader) readConfig(process procfs.Dir, path string) (content []byte, alive bool) {
	if !filepath.IsAbs(path) {
		path = filepath.Join("/", process.WorkingDir(), path)
	}
	key := configKey{mountNamespace: process.MountNamespace(), path: path}
	if content, known := r.configs[key]; known {
		return content, true
	}
	file := process.InRoot(filepath.Clean(path))
	if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() { // Reading a pipe would take its data.
		content, _ = os.ReadFile(file)
	}
	// Once a process has ended, every file below its root seems to be missing.
	if _, err := os.Stat(process.InRoot("/")); err != nil {
		return nil, false
	}
	r.configs[key] = content
	return content, true
}
