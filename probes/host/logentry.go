package host

import (
	"fmt"
	"strconv"

	"stepwatch/internal/lazy"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// IOMMUFault is the Reason for a transfer of a GPU that the IOMMU has refused.
const IOMMUFault = "iommu-fault"

// LogEntry is a line of the kernel's log that is about a GPU, an NVSwitch or an OOM kill. Exactly one of
// the last three fields is set.
type LogEntry struct {
	Text string
	// Bus is the address of the device, in the form of gpu.GPU.Bus. Bus is empty for an NVSwitch.
	Bus   string
	Xid   *gpu.XidEvent
	Fault *probes.Finding
	// OOMKilledPID is the pid that was killed for lack of memory.
	OOMKilledPID int
}

// Concerns reports whether the entry is about a GPU. A fault of an NVSwitch may concern any GPU.
func (e LogEntry) Concerns(g gpu.GPU) bool {
	if e.Bus == "" {
		return e.Fault != nil
	}
	return e.Bus == g.Bus
}

// pciAddress matches a PCI address without its function, in three groups.
const pciAddress = `(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([0-9a-f]{2})`

// The lines of NVIDIA's drivers are matched from their start, since other lines quote the names of
// processes and files, which any user can choose.
var (
	xidLine = lazy.Compile(`^NVRM: Xid \((?:PCI:)?` + pciAddress +
		`(?:\.\d)?(?: GPU-I:0*(\d+)(?: GPU-CI:0*(\d+))?)?\): (\d+)`)
	sxidLine = lazy.Compile(`^nvidia-nvswitch\d+: SXid \([^)]*\): (\d+), Fatal\b`)
	lostLine = lazy.Compile(`^NVRM: GPU (?:at )?(?:PCI:)?` + pciAddress +
		`(?:\.\d)?:? +(?:GPU )?has fallen off the bus`)
	// longLostStart and longLostEnd match the long message about a lost GPU. Its first line names the GPU, and its
	// third says that the GPU is lost. The lines come in one record, with escaped line ends, or in a record each.
	longLostStart = lazy.Compile(`^NVRM: The NVIDIA GPU ` + pciAddress)
	longLostEnd   = lazy.Compile(`^NVRM: .*fallen off the bus and is not responding`)
	// iommuLines are Intel's, and AMD's without and with a driver for the device.
	iommuLines = []lazy.Pattern{
		lazy.Compile(`DMAR: \[DMA [^]]*\] Request device \[(?:0x)?` + pciAddress + `\.0\].* fault addr`),
		lazy.Compile(`IO_PAGE_FAULT device=` + pciAddress + `\.0`),
		lazy.Compile(pciAddress + `\.0: AMD-Vi: Event logged \[IO_PAGE_FAULT`),
	}
	oomLine = lazy.Compile(`[Oo]ut of memory.*: Killed process (\d+) `)
)

// logParser reads the lines of one log, in their order.
type logParser struct {
	// namedBus is the address in the last match of longLostStart.
	namedBus string
}

// parse returns the entry for the text of a line, or false if the line is of no interest.
func (p *logParser) parse(text string) (LogEntry, bool) {
	if match := xidLine().FindStringSubmatch(text); match != nil {
		xid := &gpu.XidEvent{Line: text, Instance: match[4]}
		if match[5] != "" {
			xid.Instance += "/" + match[5]
		}
		xid.Code, _ = strconv.Atoi(match[6])
		return LogEntry{Text: text, Bus: busOf(match), Xid: xid}, true
	}
	if match := sxidLine().FindStringSubmatch(text); match != nil {
		code, _ := strconv.Atoi(match[1])
		return LogEntry{Text: text, Fault: new(gpu.InterpretSXid(code))}, true
	}
	if match := lostLine().FindStringSubmatch(text); match != nil {
		return LogEntry{Text: text, Bus: busOf(match), Fault: new(gpu.LostFinding())}, true
	}
	if match := longLostStart().FindStringSubmatch(text); match != nil {
		p.namedBus = busOf(match)
	}
	if p.namedBus != "" && longLostEnd.Matches(text) {
		return LogEntry{Text: text, Bus: p.namedBus, Fault: new(gpu.LostFinding())}, true
	}
	for _, pattern := range iommuLines {
		if match := pattern().FindStringSubmatch(text); match != nil {
			fault := newFinding(LogCheck, probes.Unhealthy, IOMMUFault, "the IOMMU blocks its transfers: %s", text)
			return LogEntry{Text: text, Bus: busOf(match), Fault: &fault}, true
		}
	}
	if match := oomLine().FindStringSubmatch(text); match != nil {
		pid, _ := strconv.Atoi(match[1])
		return LogEntry{Text: text, OOMKilledPID: pid}, true
	}
	return LogEntry{}, false
}

// busOf returns the address in a match whose first groups are those of pciAddress.
func busOf(match []string) string {
	domain, _ := strconv.ParseUint(match[1], 16, 32) // A line may leave out domain 0.
	return fmt.Sprintf("%04x:%s:%s.0", domain, match[2], match[3])
}
