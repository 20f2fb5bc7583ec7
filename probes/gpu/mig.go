package gpu

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/probes"
)

// noInstance is the id that NVML gives if an event belongs to no MIG instance.
const noInstance = 0xFFFFFFFF

// XidEvent is an Xid as NVML or the kernel's log reports it.
type XidEvent struct {
	Code int
	// Line is what the kernel has logged. It is empty for an event from NVML.
	Line string
	// Instance is "GI" or "GI/CI" if the driver attributes the Xid to a MIG instance.
	Instance string
}

func instancePath(gpuInstance, computeInstance uint32) string {
	switch {
	case gpuInstance == noInstance:
		return ""
	case computeInstance == noInstance:
		return fmt.Sprint(gpuInstance)
	}
	return fmt.Sprintf("%d/%d", gpuInstance, computeInstance)
}

// InterpretXid says what an Xid on g means to a job. In MIG mode, an Xid in another job's instance is ignored.
// pids are the job's processes. They identify the job's instance if no instance was selected.
func (g GPU) InterpretXid(event XidEvent, pids []int) (finding probes.Finding, noteworthy bool) {
	finding, noteworthy = xidFinding(event.Code, event.Line)
	if len(g.Instances) == 0 {
		return finding, noteworthy
	}
	if event.Instance == "" {
		if xids[event.Code].confined {
			finding = perhapsAnotherInstance(finding)
		}
		return finding, noteworthy
	}
	affected := func(instance Instance) bool {
		return strings.HasPrefix(instance.Path+"/", event.Instance+"/")
	}
	own := g.ownInstances(pids)
	switch {
	case slices.ContainsFunc(own, affected):
		return finding, noteworthy
	case len(own) == 0 && slices.ContainsFunc(g.Instances, affected):
		return perhapsAnotherInstance(finding), noteworthy
	}
	return finding, false
}

// ownInstances returns the MIG instances of g that are known to be the job's. In a container NVML lists
// only the instances that the container was given.
func (g GPU) ownInstances(pids []int) (own []Instance) {
	for _, instance := range g.Instances {
		selected := instance.UUID == g.Instance || len(g.Instances) == 1
		if selected || instance.Load.Runs(pids) {
			own = append(own, instance)
		}
	}
	return own
}

func perhapsAnotherInstance(finding probes.Finding) probes.Finding {
	if finding.Verdict == probes.Unhealthy {
		finding.Verdict = probes.Unknown
		finding.Message += ", perhaps in another MIG instance"
	}
	return finding
}
