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
	// blameFor, if set, replaces blame. It reads the Xid's line in the kernel's log.
	blameFor func(line string) blame
	// confined means that in MIG mode the error harms only the instance in which it has occurred.
	confined bool
}

var xids = map[int]xid{
	13:  {meaning: "a kernel has raised an exception", blame: program},
	31:  {meaning: "a kernel has accessed a bad address", blame: program},
	43:  {meaning: "a channel was stopped after a fault of its program", blame: nobody},
	45:  {meaning: "channels were cleaned up", blame: nobody},
	46:  {meaning: "the GPU has stopped processing", blame: hardware},
	48:  {meaning: "a double-bit ECC error", blame: hardware, confined: true},
	62:  {meaning: "a microcontroller has halted", blame: hardware},
	63:  {meaning: "a row of memory was marked for replacement", blame: nobody},
	64:  {meaning: "a row of memory could not be replaced", blame: hardware},
	74:  {meaning: "an NVLink error", blameFor: blameForXid74},
	79:  {meaning: "the GPU has fallen off the bus", blame: hardware},
	92:  {meaning: "many single-bit ECC errors", blame: nobody},
	94:  {meaning: "a memory error that was contained to one program", blame: program},
	95:  {meaning: "a memory error that was not contained", blame: hardware},
	109: {meaning: "a context switch has timed out", blame: doubtful},
	110: {meaning: "a security fault", blame: hardware},
	119: {meaning: "the GPU's system processor does not answer", blame: hardware},
	120: {meaning: "an error in the GPU's system processor", blame: hardware},
	136: {meaning: "a link has failed to train", blame: hardware},
	140: {meaning: "an ECC error from which the GPU has not recovered", blame: hardware},
	143: {meaning: "the GPU has failed to initialise", blame: hardware},
	144: {meaning: "an NVLink error", blameFor: blameForNVLink5},
	145: {meaning: "an NVLink error", blameFor: blameForNVLink5},
	146: {meaning: "an NVLink error", blameFor: blameForNVLink5},
	147: {meaning: "an NVLink error", blameFor: blameForNVLink5},
	148: {meaning: "an NVLink error", blameFor: blameForNVLink5},
	149: {meaning: "an NVLink error", blameFor: blameForNVLink5},
	150: {meaning: "an NVLink error", blameFor: blameForNVLink5},
	154: {meaning: "the driver asks for a recovery", blameFor: blameForRecovery},
	155: {meaning: "an NVLink has gone down", blame: hardware},
	156: {meaning: "a part of the GPU was retired", blame: hardware},
	158: {meaning: "a fatal timeout", blame: hardware},
}

// xidFinding interprets one of the driver's error events. line is what the kernel has logged for it, if known.
func xidFinding(code int, line string) (finding probes.Finding, noteworthy bool) {
	x, known := xids[code]
	if !known {
		x.meaning = "an error that stepwatch does not know"
	}
	if x.blameFor != nil {
		x.blame = x.blameFor(line)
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
