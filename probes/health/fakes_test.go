package health

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
)

const (
	jobPID       = 77
	childTimeout = 20 * time.Second
)

// idleGPUs returns healthy GPUs that have the UUIDs "GPU-0", "GPU-1" and so on.
func idleGPUs(count int) []gpu.GPU {
	var gpus []gpu.GPU
	for index := range count {
		gpus = append(gpus, gpu.GPU{
			Index:    index,
			UUID:     fmt.Sprint("GPU-", index),
			Bus:      fmt.Sprint("bus-", index),
			Load:     &gpu.Load{},
			Hardware: &gpu.HardwareState{},
			Findings: []probes.Finding{{Check: "nvml", Verdict: probes.Healthy, Reason: "ok"}},
		})
	}
	return gpus
}

// threeGPUTopology has a PCIe switch between the first two GPUs. The third GPU is on another NUMA node.
var threeGPUTopology = []gpu.Path{
	{Low: 0, High: 1, Type: gpu.PathPIX},
	{Low: 0, High: 2, Type: gpu.PathSYS},
	{Low: 1, High: 2, Type: gpu.PathSYS},
}

// settingsOf describes processes, each given by its variables. The word "cuda" makes a process load the driver.
func settingsOf(processes ...string) []inspect.ProcessSettings {
	var settings []inspect.ProcessSettings
	for _, process := range processes {
		environ := strings.Fields(process)
		settings = append(settings, inspect.ProcessSettings{
			RankInfo: launcher.RankInfoOf(environ),
			NCCL:     nccl.SettingsOf(environ),
			HasCUDA:  slices.Contains(environ, "cuda"),
		})
	}
	return settings
}

func findingOf(verdict probes.Verdict, reason string) probes.Finding {
	return probes.Finding{Check: "nvml", Verdict: verdict, Reason: reason, Message: reason}
}

// fakeNode stands in for the driver, the host, the kernel's log and the job. Once its monitor runs, a test changes the
// node only through change.
type fakeNode struct {
	// updates is what the watcher reports. Closing it ends the watcher with watcherErr.
	updates chan gpu.WatchUpdate

	mu         sync.Mutex
	gpus       []gpu.GPU
	nvmlHangs  bool
	watcherErr error
	ports      host.Ports
	// unreadLog has the entries of the kernel's log that the monitor has not read yet.
	unreadLog    []host.LogEntry
	oomKillCount int
	checkVerdict probes.Verdict
	// loggedByProbe is what the CUDA probe makes the kernel log.
	loggedByProbe []host.LogEntry

	processSettings []inspect.ProcessSettings
	cudaRanks       int
	lastAdvance     time.Time

	// The remaining fields record what the monitor has done.
	warnings             []string
	cudaCounts           int
	probedPlan           gpu.ProbePlan
	probedVisibleDevices string
}

// withNode runs a test on a node with idle GPUs, under a fake clock.
func withNode(t *testing.T, gpus int, test func(*testing.T, *fakeNode)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		test(t, &fakeNode{updates: make(chan gpu.WatchUpdate), gpus: idleGPUs(gpus), checkVerdict: probes.Healthy})
	})
}

// newMonitor returns a monitor of the node, with one --check command.
func (n *fakeNode) newMonitor(t *testing.T, environ ...string) *Monitor {
	warn := func(err error) {
		n.change(func() { n.warnings = append(n.warnings, strings.TrimPrefix(err.Error(), "warning: ")) })
	}
	monitor := newMonitor(Config{Checks: []string{"check"}, Timeout: childTimeout}, environ, n, n, warn)
	t.Cleanup(monitor.StopCountingEvents) // ends the sampling of the settings
	return monitor
}

// launch takes the baseline and starts an attempt.
func (n *fakeNode) launch(t *testing.T, environ ...string) *Monitor {
	monitor := n.newMonitor(t, environ...)
	monitor.Baseline(t.Context())
	monitor.BeginAttempt()
	monitor.FollowJob(n)
	return monitor
}

func (n *fakeNode) change(work func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	work()
}

// read returns a field of the node under the node's lock.
func read[T any](n *fakeNode, field *T) T {
	n.mu.Lock()
	defer n.mu.Unlock()
	return *field
}

// sendSurvey makes the watcher report the GPUs, and waits until the monitor has taken them in.
func (n *fakeNode) sendSurvey() {
	n.updates <- gpu.WatchUpdate{Inventory: new(n.survey(context.Background()))}
	synctest.Wait()
}

func (n *fakeNode) sendXid(uuid string, code int) {
	n.updates <- gpu.WatchUpdate{UUID: uuid, Xid: gpu.XidEvent{Code: code}}
	synctest.Wait()
}

func (n *fakeNode) runJobOn(index int) {
	n.change(func() { n.gpus[index].Load = &gpu.Load{PIDs: []int{jobPID}} })
	n.sendSurvey()
}

// advanceClock moves the fake clock on, and waits until the monitor has caught up.
func advanceClock(duration time.Duration) {
	<-time.After(duration)
	synctest.Wait()
}

func (n *fakeNode) wantWarnings(t *testing.T, want ...string) {
	t.Helper()
	if got := read(n, &n.warnings); !slices.Equal(got, want) {
		t.Errorf("the warnings are %q, want %q", got, want)
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// These methods make the node a gpuSensor.

func (n *fakeNode) mayHaveDriver() bool { return true }

func (n *fakeNode) survey(ctx context.Context) gpu.Inventory {
	if read(n, &n.nvmlHangs) {
		<-ctx.Done()
		return gpu.FailedSurvey(ctx.Err())
	}
	var survey gpu.Inventory
	n.change(func() { survey.GPUs = slices.Clone(n.gpus) })
	return survey
}

func (n *fakeNode) watch(ctx context.Context, use func(gpu.WatchUpdate)) error {
	use(gpu.WatchUpdate{Inventory: new(n.survey(ctx))})
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case update, open := <-n.updates:
			if !open {
				return read(n, &n.watcherErr)
			}
			use(update)
		}
	}
}

func (n *fakeNode) visible(_ context.Context, survey gpu.Inventory) []gpu.GPU { return survey.GPUs }

func (n *fakeNode) topology(context.Context) []gpu.Path { return threeGPUTopology }

// runProbe passes every GPU that it is allowed to see.
func (n *fakeNode) runProbe(_ context.Context, plan gpu.ProbePlan, visibleDevices string) ([]gpu.ProbeUpdate, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.probedPlan = plan
	n.probedVisibleDevices = visibleDevices
	n.unreadLog = append(n.unreadLog, n.loggedByProbe...)
	listed := gpu.Visible(n.gpus, visibleDevices, visibleDevices != "")
	updates := []gpu.ProbeUpdate{{Listed: true, GPUs: slices.Clone(listed)}}
	for ordinal := range listed {
		updates = append(updates, gpu.ProbeUpdate{Ordinal: ordinal, Finding: new(findingOf(probes.Healthy, "ok"))})
	}
	return updates, nil
}

// These methods make the node a hostSensor and a kernelLog.

func (n *fakeNode) openKernelLog(bool) (kernelLog, *probes.Finding) { return n, nil }

func (n *fakeNode) oomKills() int { return read(n, &n.oomKillCount) }

func (n *fakeNode) hasAMDProcessor() bool { return false }

func (n *fakeNode) links(context.Context, []string) (inspect.Links, error) {
	return inspect.Links{Ports: read(n, &n.ports)}, nil
}

func (n *fakeNode) settings(context.Context, []proc.Process) []inspect.ProcessSettings {
	return read(n, &n.processSettings)
}

func (n *fakeNode) runCheck(_ context.Context, command string) probes.Finding {
	return probes.Finding{Check: host.UserCheck, Verdict: read(n, &n.checkVerdict), Message: command}
}

func (n *fakeNode) Read() []host.LogEntry {
	n.mu.Lock()
	defer n.mu.Unlock()
	entries := n.unreadLog
	n.unreadLog = nil
	return entries
}

func (n *fakeNode) Close() {}

// These methods make the node a Job.

func (n *fakeNode) Processes() []proc.Process { return []proc.Process{{PID: jobPID}} }

func (n *fakeNode) Ranks() int { return 1 }

func (n *fakeNode) LastAdvance() time.Time { return read(n, &n.lastAdvance) }

func (n *fakeNode) UsingCUDA() int {
	n.change(func() { n.cudaCounts++ })
	return read(n, &n.cudaRanks)
}
