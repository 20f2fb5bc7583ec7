package host

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/probes"
)

const (
	adaptersDir = "sys/class/infiniband"
	portCheck   = "ib"
	portActive  = "ACTIVE"
)

// Ports holds the state of each InfiniBand port, by names such as "mlx5_0:1". A state that cannot be read is "".
type Ports map[string]string

// HasPorts reports whether the node has an InfiniBand adapter. Unlike Ports, it cannot hang on faulty firmware.
func (r Root) HasPorts() bool {
	entries, _ := os.ReadDir(r.path(adaptersDir))
	return len(entries) > 0
}

// Ports reads the state of each port. It skips adapters that have no device file in /dev/infiniband.
func (r Root) Ports() Ports {
	ports := Ports{}
	paths, _ := filepath.Glob(r.path(adaptersDir, "*/ports/*"))
	for _, path := range paths {
		adapter := filepath.Dir(filepath.Dir(path))
		if r.lacksDeviceFile(adapter) {
			continue
		}
		_, state, _ := strings.Cut(readText(filepath.Join(path, "state")), ": ")
		ports[filepath.Base(adapter)+":"+filepath.Base(path)] = state
	}
	return ports
}

// lacksDeviceFile reports whether the device file of an adapter is missing. A container sees all of the host's
// adapters in /sys, and can use only those whose files it was given.
func (r Root) lacksDeviceFile(adapter string) bool {
	devices, _ := os.ReadDir(filepath.Join(adapter, "device/infiniband_verbs"))
	for _, device := range devices {
		if exists(r.path("dev/infiniband", device.Name())) {
			return false
		}
	}
	return len(devices) > 0
}

// CompareWith compares the ports with their state at the launch, because a port with no cable is normal. A port
// that has gone down is a fault only if the job may use it. whyUnused says why the job cannot use a port,
// or returns "".
func (p Ports) CompareWith(before Ports, whyUnused func(port string) string) []probes.Finding {
	var changes []probes.Finding
	for _, name := range slices.Sorted(maps.Keys(before)) {
		if before[name] == portActive && p[name] != portActive {
			changes = append(changes, p.judgeInactive(name, whyUnused(name)))
		}
	}
	if len(changes) > 0 {
		return []probes.Finding{probes.WorstFinding(changes)}
	}
	active := 0
	for _, state := range p {
		if state == portActive {
			active++
		}
	}
	switch {
	case len(p) == 0:
		return nil
	case active == 0:
		return []probes.Finding{newFinding(portCheck, probes.Unknown, "no-port", "no InfiniBand port is active")}
	}
	return []probes.Finding{
		newFinding(portCheck, probes.Healthy, "ok", "%d of %d InfiniBand ports are active", active, len(p)),
	}
}

// judgeInactive judges a port that was active at the launch, and is not active now.
func (p Ports) judgeInactive(name, whyUnused string) probes.Finding {
	state, listed := p[name]
	if !listed {
		state = "gone"
	}
	switch {
	case state == "":
		return newFinding(portCheck, probes.Unknown, "unreadable",
			"cannot read the state of InfiniBand port %s", name)
	case whyUnused != "":
		return newFinding(portCheck, probes.Unknown, "port-down",
			"InfiniBand port %s is %s, but %s", name, state, whyUnused)
	case listed && state != "DOWN": // In INIT and ARMED the link is up, and the port waits for the fabric.
		return newFinding(portCheck, probes.Unknown, "port-down",
			"InfiniBand port %s has a link, but its state is %s; is the subnet manager running?", name, state)
	}
	return newFinding(portCheck, probes.Unhealthy, "port-down",
		"InfiniBand port %s was active at the launch, and is %s", name, state)
}
