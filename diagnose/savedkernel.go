package diagnose

import (
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/probes"
)

// This file adds a saved kernel's log to the explanation of a job.

// KernelFinding is a line of the kernel's log about a device. Bus is the device's address, if the line has one.
type KernelFinding struct {
	probes.Finding
	Bus string
}

func (f KernelFinding) fault() probes.Fault {
	return probes.Fault{GPU: f.Bus, Reason: f.Reason, Message: f.Message}
}

// explainByKernelLog applies if no other rule has, and the kernel's log has a finding.
func (j *savedJob) explainByKernelLog() Diagnosis {
	if len(j.KernelFindings) == 0 {
		return Diagnosis{}
	}
	first := j.KernelFindings[0]
	d := Diagnosis{Cause: Unknown, Summary: first.fault().String()}
	if first.Verdict == probes.Healthy { // The program was at fault.
		d.Cause = Crash
	}
	if i := slices.IndexFunc(j.KernelFindings, isUnhealthy); i >= 0 {
		d = Diagnosis{Cause: GPUFault, Summary: j.KernelFindings[i].fault().String()}
	}
	return d
}

func isUnhealthy(finding KernelFinding) bool { return finding.Verdict == probes.Unhealthy }

// gpuRelatedError matches the errors that a fault of a GPU may cause.
var gpuRelatedError = lazy.Compile(`(?i)cuda|nccl|cublas|cudnn|\bgpu|\bhip\b|nvlink|xla`)

// withKernelFindings makes a fault of the hardware the cause, unless the job has failed in a way that no such fault
// explains. The kernel's log may be older than the job. The other findings become notes.
func (j *savedJob) withKernelFindings(d Diagnosis) Diagnosis {
	mayBeHardware := d.Cause.MayHangOnGPU() || d.Cause == GPUFault || d.TimedOut != nil && len(j.ToolStacks) == 0 ||
		d.Cause == RankDied || d.Cause == Unknown || d.Cause == Crash && gpuRelatedError.Matches(d.Error)
	if i := slices.IndexFunc(j.KernelFindings, isUnhealthy); i >= 0 && mayBeHardware {
		d.Notes = filter(d.Notes, func(note string) bool { return !strings.Contains(note, raiseTheTimeout) })
		d = d.WithFault(j.KernelFindings[i].fault())
	}
	if j.OOMKill != "" && d.Cause != OOM {
		d.Notes = append(d.Notes, "the kernel's log also has: "+j.OOMKill)
	}
	others := filter(j.KernelFindings, func(f KernelFinding) bool { return f.fault().String() != d.Summary })
	for _, finding := range firstN(others, maxListed) {
		d.Notes = append(d.Notes, "the kernel's log also has: "+finding.fault().String())
	}
	return d
}
