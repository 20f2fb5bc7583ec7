package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"stepwatch/internal/proc"
	"stepwatch/record"
)

// home is one test's home and working directory, with the environment that its jobs get.
type home struct {
	t   testing.TB
	dir string
	env []string
}

// newHome makes a home whose PATH leads to one of the builds in stageDir.
func newHome(t testing.TB, build string) *home {
	t.Helper()
	dir, err := os.MkdirTemp(stageDir, "")
	must(t, err)
	if os.Getuid() == 0 {
		must(t, os.Chown(dir, nobody, nobody))
	}
	h := &home{t: t, dir: dir, env: []string{
		"HOME=" + dir,
		"TMPDIR=" + dir,
		"LANG=C.UTF-8",
		"PATH=" + filepath.Join(stageDir, build) + ":" + toolsDir + "/venv/bin:/usr/local/bin:/usr/bin:/bin",
		"GORACE=atexit_sleep_ms=0 log_path=" + filepath.Join(dir, "race"),
		// The ranks share few cores, and stay on loopback.
		"OMP_NUM_THREADS=1",
		"GLOO_SOCKET_IFNAME=lo",
		"OMPI_MCA_rmaps_base_oversubscribe=1",
		"OMPI_MCA_btl=self,vader",
		"OMPI_MCA_oob_tcp_if_include=lo",
		"UCX_TLS=self,sm",
	}}
	t.Cleanup(func() {
		h.wantNoProcessLeft()
		h.wantNoDataRace()
		h.wantReplaysToAgree()
	})
	return h
}

func (h *home) wantNoProcessLeft() {
	for _, process := range h.processes() {
		h.t.Errorf("pid %d (%s) was left behind", process.PID, process.Name)
		process.Signal(syscall.SIGKILL)
	}
}

func (h *home) wantNoDataRace() {
	logs, _ := filepath.Glob(h.path("race.*"))
	for _, log := range logs {
		h.t.Error(h.read(filepath.Base(log)))
	}
}

// processes lists the living processes that were started in this home, without stepwatch's short-lived helpers.
func (h *home) processes() []proc.Process {
	return slices.DeleteFunc(h.processesWithHelpers(), func(process proc.Process) bool {
		// A helper is called "exe" until it has given itself its name.
		return strings.HasPrefix(process.Name, "sw-") || process.Name == "exe"
	})
}

// processesWithHelpers lists all living processes that were started in this home.
func (h *home) processesWithHelpers() []proc.Process {
	var found []proc.Process
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		process, err := proc.Find(pid)
		if err == nil && slices.Contains(proc.Environ(pid), "HOME="+h.dir) {
			found = append(found, process)
		}
	}
	return found
}

// processState returns the letter that ps shows for a process, or "" if the process has gone.
func processState(pid int) string {
	process, _ := proc.Find(pid)
	return process.State
}

// withEnv adds entries of the form NAME=value to the environment of the jobs that start from now on.
func (h *home) withEnv(entries ...string) *home {
	h.env = append(h.env, entries...)
	return h
}

// prependPath puts a folder at the front of PATH.
func (h *home) prependPath(dir string) *home {
	i := slices.IndexFunc(h.env, func(entry string) bool { return strings.HasPrefix(entry, "PATH=") })
	h.env[i] = "PATH=" + dir + ":" + strings.TrimPrefix(h.env[i], "PATH=")
	return h
}

// withOlderTorch selects PyTorch 2.4, which loads in half the time. It suits tests for which any version will do.
func (h *home) withOlderTorch() *home { return h.prependPath(toolsDir + "/torch2.4/bin") }

// withoutModules makes Python modules look absent to the jobs of a slowTest, so that no library spends time on them.
// That does not work with a library that asks for a package's metadata before the import, as Lightning does.
func (h *home) withoutModules(names ...string) *home {
	return h.withEnv("TEST_HIDDEN_MODULES=" + strings.Join(names, " "))
}

// withFullExit has a slowTest's jobs destroy all of PyTorch's objects at their exit, which testdata/site would skip.
func (h *home) withFullExit() *home { return h.withEnv("TEST_FULL_EXIT=1") }

func (h *home) path(name string) string { return filepath.Join(h.dir, name) }

// write creates an executable file, and returns its path.
func (h *home) write(name, content string) string {
	h.t.Helper()
	// A child that was forked meanwhile would hold the file open, and running the file would fail with ETXTBSY.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	must(h.t, os.MkdirAll(filepath.Dir(h.path(name)), 0o755))
	must(h.t, os.WriteFile(h.path(name), []byte(content), 0o755))
	return h.path(name)
}

// read returns the text of a file, or "" if there is no such file.
func (h *home) read(name string) string {
	data, _ := os.ReadFile(h.path(name))
	return string(data)
}

// compile builds a program or a library in this home, and returns its path.
func (h *home) compile(compiler, name string, args ...string) string {
	h.t.Helper()
	must(h.t, os.MkdirAll(filepath.Dir(h.path(name)), 0o755))
	command := exec.Command(needProgram(h.t, compiler), append(args, "-o", h.path(name))...)
	if output, err := command.CombinedOutput(); err != nil {
		h.t.Fatalf("cannot compile %s: %v\n%s", name, err, output)
	}
	return h.path(name)
}

// latestRun returns the record that "stepwatch report" finds.
func (h *home) latestRun() record.Run {
	h.t.Helper()
	return decodeStdout[record.Run](h.run(0, "report", "--json"))
}

// runSummary sums up the latest run. It gives the number of attempts, and then the cause, the culprits and the
// action of each incident, as in "2 attempts; rank-stuck [1] restart".
func (h *home) runSummary() string {
	h.t.Helper()
	run := h.latestRun()
	summary := fmt.Sprintf("%d attempts", len(run.Attempts))
	for _, incident := range run.Incidents {
		summary += fmt.Sprintf("; %s %v %s", incident.Cause, incident.Culprits, incident.Action)
	}
	return summary
}

func (h *home) wantRunSummary(want string) {
	h.t.Helper()
	equal(h.t, "the summary of the run", h.runSummary(), want)
}

// onlyIncident returns the incident of the latest run, which must have had exactly one.
func (h *home) onlyIncident() record.Incident {
	h.t.Helper()
	incidents := h.latestRun().Incidents
	if len(incidents) != 1 {
		h.t.Fatalf("there are %d incidents, want 1", len(incidents))
	}
	return incidents[0]
}
