// Package doctor is "stepwatch doctor". It checks each thing that stepwatch depends on, and gives a remedy for each
// thing that does not work. Begin with Examine, which checks this node, or with Wrapper.Examine, which checks a
// user's wrapper or container.
package doctor

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/health"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/restart/cordon"
)

// checkTimeout is the deadline of each check that can hang.
const checkTimeout = 20 * time.Second

// Result is the outcome of one check.
type Result struct {
	// Check names what was checked, such as "hook" or "nvml".
	Check string `json:"check"`
	Works bool   `json:"works"`
	// Message says what was found.
	Message string `json:"message"`
	// Remedy tells the user what to do. Remedy is empty if Works is true.
	Remedy string `json:"remedy,omitempty"`
}

func success(check, message string) Result {
	return Result{Check: check, Works: true, Message: message}
}

func failure(check, message, remedy string) Result {
	return Result{Check: check, Message: message, Remedy: remedy}
}

// counted puts a number before a noun, as in "1 rank" or "2 ranks".
func counted(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// Examine runs all checks. python is the interpreter in which the hook is tried.
func Examine(ctx context.Context, python string) []Result {
	results := checkTestJob(ctx, python)
	gpuHealth := health.Probe(ctx, health.Config{Timeout: checkTimeout})
	results = append(results, gpuResult("nvml", gpuHealth), gpuResult("cuda", gpuHealth))
	results = append(results, checkKernelLog(), checkStateDir())
	for _, permission := range cordon.Permissions(ctx) {
		results = append(results, Result{
			Check:   permission.Action,
			Works:   permission.Remedy == "",
			Message: permission.Message,
			Remedy:  permission.Remedy,
		})
	}
	return results
}

// gpuResult sums up one health check over all GPUs, by the check's worst finding.
func gpuResult(check string, report host.Report) Result {
	findings := slices.Clone(report.Findings)
	for _, device := range report.GPUs {
		findings = append(findings, device.Findings...)
	}
	findings = slices.DeleteFunc(findings, func(finding probes.Finding) bool { return finding.Check != check })
	worst := probes.WorstFinding(findings)
	switch {
	case worst.Verdict == probes.Healthy:
		return success(check, counted(len(report.GPUs), "GPU")+": "+worst.Message)
	case worst.Reason == gpu.NoDriver, len(report.GPUs) == 0:
		return failure(check, cmp.Or(worst.Message, "no GPU is visible"),
			"run doctor on a GPU node, and give a container its GPUs; stepwatch works here, but checks no GPU")
	}
	return failure(check, worst.Message, "run stepwatch probe to see the details for each GPU")
}

func checkKernelLog() Result {
	log := host.Root("").OpenKernelLog(false)
	defer log.Close()
	if log.Problem != nil {
		return failure("kernel log", "stepwatch cannot read dmesg, so it misses IOMMU faults, but not Xid errors",
			"ask an administrator to set kernel.dmesg_restrict=0")
	}
	return success("kernel log", "stepwatch can read dmesg")
}

// checkStateDir writes a file where the records of runs are kept, and removes the file again.
func checkStateDir() Result {
	dir, err := record.StateDir()
	if err == nil {
		path := filepath.Join(dir, ".doctor-"+rand.Text()) // Doctors on many nodes may share the folder.
		err = guard.WithTimeout(checkTimeout, os.ErrDeadlineExceeded, func() error {
			return cmp.Or(record.WriteAtomically(path, nil), os.Remove(path))
		})
	}
	if err != nil {
		return failure("records", err.Error(), "set XDG_STATE_HOME to a folder that is writable from all nodes")
	}
	return success("records", "the records of your runs go to "+dir)
}
