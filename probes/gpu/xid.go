package gpu

import (
	"fmt"

	"stepwatch/probes"
)

// XidCheck is the Check of a finding that comes from an event of the driver.
const XidCheck = "xid"

// blame says whose fault an Xid is.
type blame int

const (
	// doubtful may be the hardware's fault or the program's, as may an Xid that is not in the table.
	doubtful blame = iota
	hardware
	program
	// nobody is to blame for what the driver mends itself, and for the echoes of other events.
	nobody
)

type xid struct {
	blame   blame
	meaning string
	// fatalIf makes it the hardware's fault if the kernel's line matches. NVML's event has only the number.
	fatalIf probes.Pattern
}

var (
	saysFatal = probes.Lazy(`(?:^|[ ,])Fatal\b`)
	asksReset = probes.Lazy(`to 0x[0-9a-f]+ \((?:GPU Reset|Node Reboot) Required\)`)
)

var xids = map[int]xid{
	13:  {program, "a kernel has raised an exception", nil},
	31:  {program, "a kernel has accessed a bad address", nil},
	43:  {nobody, "a channel was stopped after a fault of its program", nil},
	45:  {nobody, "channels were cleaned up", nil},
	46:  {hardware, "the GPU has stopped processing", nil},
	48:  {hardware, "a double-bit ECC error", nil},
	62:  {hardware, "a microcontroller has halted", nil},
	63:  {nobody, "a row of memory was marked for replacement", nil},
	64:  {hardware, "a row of memory could not be replaced", nil},
	74:  {hardware, "an NVLink error", nil},
	79:  {hardware, "the GPU has fallen off the bus", nil},
	92:  {nobody, "many single-bit ECC errors", nil},
	94:  {program, "a memory error that was contained to one program", nil},
	95:  {hardware, "a memory error that was not contained", nil},
	109: {doubtful, "a context switch has timed out", nil},
	110: {hardware, "a security fault", nil},
	119: {hardware, "the GPU's system processor does not answer", nil},
	120: {hardware, "an error in the GPU's system processor", nil},
	136: {hardware, "a link has failed to train", nil},
	140: {hardware, "an ECC error from which the GPU has not recovered", nil},
	143: {hardware, "the GPU has failed to initialise", nil},
	144: {doubtful, "an NVLink error", saysFatal},
	145: {doubtful, "an NVLink error", saysFatal},
	146: {doubtful, "an NVLink error", saysFatal},
	147: {doubtful, "an NVLink error", saysFatal},
	148: {doubtful, "an NVLink error", saysFatal},
	149: {doubtful, "an NVLink error", saysFatal},
	150: {doubtful, "an NVLink error", saysFatal},
	154: {nobody, "the driver asks for a recovery", asksReset},
	155: {hardware, "an NVLink has gone down", nil},
	156: {hardware, "a part of the GPU was retired", nil},
	158: {hardware, "a fatal timeout", nil},
}

// Xid interprets one of the driver's error events. line is what the kernel has logged for it, if known.
func Xid(code int, line string) (finding probes.Finding, noteworthy bool) {
	x, known := xids[code]
	if !known {
		x.meaning = "an error that stepwatch does not know"
	}
	if x.fatalIf != nil && x.fatalIf.Matches(line) {
		x.blame = hardware
	}
	finding = probes.Finding{Check: XidCheck, Verdict: probes.Unknown, Reason: fmt.Sprint("xid-", code), Message: fmt.Sprintf("Xid %d: %s", code, x.meaning)}
	switch x.blame {
	case hardware:
		finding.Verdict = probes.Unhealthy
	case program:
		finding.Verdict, finding.Message = probes.Healthy, finding.Message+", which leaves the GPU usable"
	case doubtful, nobody:
	}
	return finding, x.blame != nobody
}
