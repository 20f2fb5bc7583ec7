package host

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/probes"
)

const adapters = "sys/class/infiniband"

// Ports holds the state of each InfiniBand port, by names such as "mlx5_0:1". It is empty if unreadable.
type Ports map[string]string

// HasPorts is cheap, and cannot hang as Ports can on sick firmware.
func (t Tree) HasPorts() bool {
	entries, _ := os.ReadDir(t.path(adapters))
	return len(entries) > 0
}

// Ports reads the ports.
func (t Tree) Ports() Ports {
	ports := Ports{}
	paths, _ := filepath.Glob(t.path(adapters, "*/ports/*"))
	for _, path := range paths {
		_, state, _ := strings.Cut(readText(filepath.Join(path, "state")), ": ")
		ports[filepath.Base(filepath.Dir(filepath.Dir(path)))+":"+filepath.Base(path)] = state
	}
	return ports
}

// Since judges the ports by those at the launch, since one with no cable is normal. A port that has gone
// down is a fault only to a job that needs the network.
func (p Ports) Since(before Ports, needed bool) []probes.Finding {
	const check, active = "ib", "ACTIVE"
	up := 0
	for _, state := range p {
		if state == active {
			up++
		}
	}
	for _, name := range slices.Sorted(maps.Keys(before)) {
		state, there := p[name]
		if !there {
			state = "gone"
		}
		switch {
		case before[name] != active || state == active:
		case state == "":
			return []probes.Finding{finding(check, probes.Unknown, "unreadable", "cannot read the state of InfiniBand port %s", name)}
		case needed:
			return []probes.Finding{finding(check, probes.Unhealthy, "port-down", "InfiniBand port %s was active at the launch, and is %s", name, state)}
		default:
			return []probes.Finding{finding(check, probes.Unknown, "port-down", "InfiniBand port %s is %s, but the job is on one node", name, state)}
		}
	}
	switch {
	case len(p) == 0:
		return nil
	case up == 0:
		return []probes.Finding{finding(check, probes.Unknown, "no-port", "no InfiniBand port is active")}
	}
	return []probes.Finding{finding(check, probes.Healthy, "ok", "%d of %d InfiniBand ports are active", up, len(p))}
}
