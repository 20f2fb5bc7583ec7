package host

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/probes"
)

const stopgap = "; until then, NCCL_P2P_DISABLE=1 avoids it"

// Routing tells whether traffic between the GPUs at these addresses goes through the IOMMU. Many healthy
// nodes are set up so, which is why it is never more than a lead.
func (t Tree) Routing(buses []string) []probes.Finding {
	if len(buses) < 2 {
		return nil
	}
	return []probes.Finding{t.iommu(buses), t.acs(buses)}
}

func (t Tree) iommu(buses []string) probes.Finding {
	for _, bus := range buses {
		device := t.path("sys/bus/pci/devices", bus)
		_, missing := os.Stat(device)
		_, ungrouped := os.Stat(filepath.Join(device, "iommu_group"))
		switch mode := readText(filepath.Join(device, "iommu_group/type")); {
		case missing != nil, ungrouped == nil && mode == "":
			return finding("iommu", probes.Unknown, "unreadable", "cannot read the IOMMU's mode for %s", bus)
		case strings.HasPrefix(mode, "DMA"):
			return finding("iommu", probes.Unknown, "translating",
				"the IOMMU translates for %s, which can break copies between GPUs: boot with iommu=pt, or switch it off"+stopgap, bus)
		}
	}
	return finding("iommu", probes.Healthy, "ok", "the IOMMU is off, or passes the GPUs through")
}

func (t Tree) acs(buses []string) probes.Finding {
	var redirecting []string
	for _, bus := range buses {
		device, err := filepath.EvalSymlinks(t.path("sys/bus/pci/devices", bus))
		if err != nil {
			return finding("acs", probes.Unknown, "unreadable", "cannot find the PCIe bridges above %s", bus)
		}
		for bridge := filepath.Dir(device); strings.Count(filepath.Base(bridge), ":") == 2; bridge = filepath.Dir(bridge) {
			config, _ := os.ReadFile(filepath.Join(bridge, "config"))
			if len(config) < 256 { // an ordinary user gets the first 64 bytes
				return finding("acs", probes.Unknown, "unreadable", "only root can read whether PCIe ACS is on: sudo lspci -vvv | grep ACSCtl")
			}
			if name := filepath.Base(bridge); redirects(config) && !slices.Contains(redirecting, name) {
				redirecting = append(redirecting, name)
			}
		}
	}
	if len(redirecting) > 0 {
		return finding("acs", probes.Unknown, "redirecting",
			"PCIe ACS sends traffic between GPUs through the CPU at %s: switch it off in the BIOS, or with setpci -s %s ECAP_ACS+0x6.w=0"+stopgap,
			strings.Join(redirecting, ", "), redirecting[0])
	}
	return finding("acs", probes.Healthy, "ok", "PCIe ACS does not redirect traffic between the GPUs")
}

// redirects walks the extended capabilities in a bridge's configuration space.
func redirects(config []byte) bool {
	const first, acs, redirectBits = 0x100, 0x0d, 0b1100 // requests and completions
	for at, steps := first, 0; at >= first && at+8 <= len(config) && steps < len(config)/8; steps++ {
		header := binary.LittleEndian.Uint32(config[at:])
		if header&0xffff == acs {
			return binary.LittleEndian.Uint16(config[at+6:])&redirectBits != 0
		}
		at = int(header>>20) &^ 3
	}
	return false
}

// HasAMDProcessor reports whether the node's CPUs are AMD's.
func (t Tree) HasAMDProcessor() bool {
	return strings.Contains(readText(t.path("proc/cpuinfo")), "AuthenticAMD")
}
