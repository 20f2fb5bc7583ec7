package host

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/procfs"
	"stepwatch/probes"
)

const (
	pciDevicesDir = "sys/bus/pci/devices"
	iommuCheck    = "iommu"
	acsCheck      = "acs"
	p2pWorkaround = "; until then, set NCCL_P2P_DISABLE=1"
)

// CheckRouting checks whether traffic between the GPUs at these PCI addresses goes through the IOMMU. Many healthy
// nodes are set up that way, so the verdict is never worse than unknown.
func (r Root) CheckRouting(buses []string) []probes.Finding {
	if len(buses) < 2 {
		return nil
	}
	return []probes.Finding{r.checkIOMMU(buses), r.checkACS(buses)}
}

// checkIOMMU looks for a GPU whose transfers the IOMMU translates.
func (r Root) checkIOMMU(buses []string) probes.Finding {
	for _, bus := range buses {
		device := r.path(pciDevicesDir, bus)
		group := filepath.Join(device, "iommu_group")
		mode := readText(filepath.Join(group, "type"))
		switch {
		case !exists(device), exists(group) && mode == "":
			return newFinding(iommuCheck, probes.Unknown, "unreadable", "cannot read the IOMMU's mode for %s", bus)
		case strings.HasPrefix(mode, "DMA"):
			return newFinding(iommuCheck, probes.Unknown, "translating",
				"the IOMMU translates for %s, which can break copies between GPUs: "+
					"boot with iommu=pt, or switch it off"+p2pWorkaround, bus)
		}
	}
	return newFinding(iommuCheck, probes.Healthy, "ok", "the IOMMU is off, or passes the GPUs through")
}

// checkACS looks for bridges above the GPUs whose Access Control Services redirect peer-to-peer traffic to the CPU.
func (r Root) checkACS(buses []string) probes.Finding {
	const minConfigSize = 256 // An ordinary user gets only the first 64 bytes.
	var redirecting []string
	for _, bus := range buses {
		device, err := filepath.EvalSymlinks(r.path(pciDevicesDir, bus))
		if err != nil {
			return newFinding(acsCheck, probes.Unknown, "unreadable", "cannot find the PCIe bridges above %s", bus)
		}
		for bridge := filepath.Dir(device); isPCIDevice(bridge); bridge = filepath.Dir(bridge) {
			config, _ := os.ReadFile(filepath.Join(bridge, "config"))
			if len(config) < minConfigSize {
				return newFinding(acsCheck, probes.Unknown, "unreadable",
					"only root can read whether PCIe ACS is on: sudo lspci -vvv | grep ACSCtl")
			}
			name := filepath.Base(bridge)
			if acsRedirects(config) && !slices.Contains(redirecting, name) {
				redirecting = append(redirecting, name)
			}
		}
	}
	if len(redirecting) > 0 {
		return newFinding(acsCheck, probes.Unknown, "redirecting",
			"PCIe ACS sends traffic between GPUs through the CPU at %s: "+
				"switch it off in the BIOS, or with setpci -s %s ECAP_ACS+0x6.w=0"+p2pWorkaround,
			strings.Join(redirecting, ", "), redirecting[0])
	}
	return newFinding(acsCheck, probes.Healthy, "ok", "PCIe ACS does not redirect traffic between the GPUs")
}

// isPCIDevice reports whether a directory has a name such as "0000:00:01.0". A root complex has "pci0000:00".
func isPCIDevice(dir string) bool { return strings.Count(filepath.Base(dir), ":") == 2 }

// acsRedirects finds ACS in the list of extended capabilities in a bridge's configuration space, and reports whether
// ACS redirects requests or completions.
func acsRedirects(config []byte) bool {
	const (
		firstCapability = 0x100
		capabilitySize  = 8
		acsID           = 0x0d
		controlOffset   = 6
		redirectBits    = 0b1100
	)
	offset := firstCapability
	for range len(config) / capabilitySize { // A corrupt list can be a cycle.
		if offset < firstCapability || offset+capabilitySize > len(config) {
			break
		}
		header := binary.LittleEndian.Uint32(config[offset:])
		if header&0xffff == acsID {
			return binary.LittleEndian.Uint16(config[offset+controlOffset:])&redirectBits != 0
		}
		offset = int(header>>20) &^ 3
	}
	return false
}

// HasAMDProcessor reports whether the node's CPUs are AMD's.
func (r Root) HasAMDProcessor() bool { return procfs.CPUVendor(string(r)) == "AuthenticAMD" }
