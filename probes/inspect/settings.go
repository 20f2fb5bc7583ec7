package inspect

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/host"
	"stepwatch/probes/nccl"
)

const (
	// maxSettingsProcesses bounds the processes whose settings are read at one time.
	maxSettingsProcesses = 256
	// firstExtraFile is the descriptor that a child has for the first of its Helper.Files.
	firstExtraFile = 3
)

// ProcessSettings is what decides which links a process can use.
type ProcessSettings struct {
	Place launcher.RankInfo
	// CUDA means that the process has loaded the driver.
	CUDA bool
	// NCCL has the variables of the process, and those of the nccl.conf files that the process sees.
	NCCL nccl.Settings
	// UCXDevices is UCX_NET_DEVICES, by which MPI picks its ports.
	UCXDevices string
}

// settingsRequest names a process for the child. Memory is the child's descriptor for the memory of the
// process, or 0.
type settingsRequest struct{ PID, Memory int }

// Settings reads the settings of processes, in their order, and leaves out those that have ended. It
// returns none at all if the time runs out, as it does on a home folder that is stalled.
func (in *Inspector) Settings(ctx context.Context, all []proc.Process) []ProcessSettings {
	all = all[:min(len(all), maxSettingsProcesses)]
	requests := make([]settingsRequest, len(all))
	for i, p := range all {
		requests[i].PID = p.PID
	}
	// Under Yama only an ancestor may open the memory of a process, so the child cannot.
	helper := proc.Helper{Name: hostRole}
	openMemory := func(pid int) *os.File {
		file, _ := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
		return file
	}
	each(ctx, in, all[:min(len(all), memoryLimit())], openMemory, func(i int, file *os.File) {
		if file != nil {
			requests[i].Memory = firstExtraFile + len(helper.Files)
			helper.Files = append(helper.Files, file)
		}
	})
	answers, _ := ask[[]ProcessSettings](ctx, helper, hostQuestion{Settings: requests})
	for _, file := range helper.Files {
		_ = file.Close()
	}
	if len(answers) == 0 {
		return nil
	}
	return answers[0]
}

// settingsReader is the child's half of Settings. It reads each file once for all processes.
type settingsReader struct {
	environs    host.EnvironReader
	accountHome string
	// configs has the content of each file, by the mount namespace and the path.
	configs map[[2]string][]byte
}

func readSettings(requests []settingsRequest) (all []ProcessSettings) {
	reader := settingsReader{configs: map[[2]string][]byte{}}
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
	pid := request.PID
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	var environ []string
	if request.Memory != 0 {
		memory := os.NewFile(uintptr(request.Memory), "memory")
		defer memory.Close()
		_ = guard.Catch("reading an environment", func() { environ, _ = r.environs.Read(pid, string(maps), memory) })
	}
	if len(environ) == 0 {
		environ = proc.Environ(pid)
	}
	settings = ProcessSettings{
		Place:      launcher.RankInfoOf(environ),
		CUDA:       bytes.Contains(maps, []byte("/libcuda.so")),
		NCCL:       nccl.SettingsOf(environ),
		UCXDevices: valueOf(environ, "UCX_NET_DEVICES"),
	}
	for _, path := range settings.NCCL.ConfigFiles(valueOf(environ, "HOME"), r.accountHome) {
		content, alive := r.config(pid, path)
		if !alive {
			return settings, false
		}
		settings.NCCL.AddConfig(bytes.NewReader(content))
	}
	return settings, len(environ) > 0
}

// config returns a file as a process sees it, which may be from inside a container. A file that is
// missing is empty.
func (r *settingsReader) config(pid int, path string) (content []byte, alive bool) {
	processDir := fmt.Sprint("/proc/", pid)
	if !filepath.IsAbs(path) {
		workingDir, _ := os.Readlink(processDir + "/cwd")
		path = filepath.Join(workingDir, path)
	}
	namespace, _ := os.Readlink(processDir + "/ns/mnt")
	key := [2]string{namespace, path}
	if content, known := r.configs[key]; known {
		return content, true
	}
	file := filepath.Join(processDir, "root", path)
	if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() { // a pipe must not be read
		content, _ = os.ReadFile(file)
	}
	// Once a process has ended, every file below /proc/PID/root seems to be missing.
	if _, err := os.Stat(processDir + "/root"); err != nil {
		return nil, false
	}
	r.configs[key] = content
	return content, true
}

func valueOf(environ []string, name string) string {
	for _, entry := range environ {
		if value, found := strings.CutPrefix(entry, name+"="); found {
			return value
		}
	}
	return ""
}
