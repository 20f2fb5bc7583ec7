package gpu

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/probes"
)

// noInstance is the id that NVML gives if an event belongs to no MIG instance.
const noInstance = 0xFFFFFFFF

// Instance is a part of a GPU in MIG mode.
type Instance struct {
	UUID string `json:"uuid"`
	// Path is "GI/CI": the ids of the GPU instance and of the compute instance. Drivers before 470 name an instance so.
	Path string `json:"path"`
	Load *Load  `json:"load,omitempty"`
}

// narrowedTo selects the MIG instance with this UUID, if g has that instance. The load of the other instances is left
// out, because they belong to other jobs.
func (g GPU) narrowedTo(uuid string) GPU {
	i := slices.IndexFunc(g.Instances, func(instance Instance) bool { return instance.UUID == uuid })
	if i < 0 {
		return g
	}
	load := *g.Instances[i].Load
	// Power is measured only for the whole GPU.
	load.Watts = g.Load.Watts
	load.WattsLimit = g.Load.WattsLimit
	g.Instance = uuid
	g.Load = &load
	return g
}

// instancePath turns the ids in an event of NVML into the form of XidEvent.Instance.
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
	finding, noteworthy = event.Interpret()
	if len(g.Instances) == 0 {
		return finding, noteworthy
	}
	if event.Instance == "" {
		if xids[event.Code].confinedToInstance {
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
		if selected || instance.Load.RunsAnyOf(pids) {
			own = append(own, instance)
		}
	}
	return own
}

// perhapsAnotherInstance gives the verdict Unknown to a fault that may have harmed only another job's instance.
func perhapsAnotherInstance(finding probes.Finding) probes.Finding {
	if finding.Verdict == probes.Unhealthy {
		finding.Verdict = probes.Unknown
		finding.Message += ", perhaps in another MIG instance"
	}
	return finding
}
