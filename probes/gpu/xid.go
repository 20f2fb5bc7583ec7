package gpu

import (
	"fmt"

	"stepwatch/probes"
)

// XidEvent is an Xid, one of the driver's numbered error events, as NVML or the kernel's log reports it.
type XidEvent struct {
	Code int
	// Line is what the kernel has logged. It is empty for an event from NVML.
	Line string
	// Instance is "GI" or "GI/CI" if the driver attributes the Xid to a MIG instance.
	Instance string
}

// blame says whose fault an Xid is.
type blame int

const (
	// doubtful means that the hardware or the program may be at fault. An Xid that is not in the table is doubtful.
	doubtful blame = iota
	hardware
	program
	// nobody is to blame for what the driver repairs itself, or for the side effects of other events.
	nobody
)

// xidRule says what one Xid means.
type xidRule struct {
	meaning string
	blame   blame
	// blameFor, if set, replaces blame. It reads the Xid's line in the kernel's log.
	blameFor func(line string) blame
	// confinedToInstance means that in MIG mode the error harms only the instance in which it has occurred.
	confinedToInstance bool
}

// xids has the rule for each Xid that stepwatch knows, by its number.
var xids = map[int]xidRule{
	13:  {meaning: "a kernel has raised an exception", blame: program},
	31:  {meaning: "a kernel has accessed a bad address", blame: program},
	43:  {meaning: "a channel was stopped after a fault of its program", blame: nobody},
	45:  {meaning: "channels were cleaned up", blame: nobody},
	46:  {meaning: "the GPU has stopped processing", blame: hardware},
	48:  {meaning: "a double-bit ECC error", blame: hardware, confinedToInstance: true},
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

// Interpret says what the event means by itself, with nothing known of the GPU or of its jobs. An event that is not
// noteworthy should be ignored.
func (e XidEvent) Interpret() (finding probes.Finding, noteworthy bool) {
	rule, known := xids[e.Code]
	if !known {
		rule.meaning = "an error that stepwatch does not know"
	}
	if rule.blameFor != nil {
		rule.blame = rule.blameFor(e.Line)
	}
	finding = probes.Finding{
		Check:   XidCheck,
		Reason:  fmt.Sprint("xid-", e.Code),
		Message: fmt.Sprintf("Xid %d: %s", e.Code, rule.meaning),
	}
	switch rule.blame {
	case hardware:
		finding.Verdict = probes.Unhealthy
	case program:
		finding.Verdict = probes.Healthy
		finding.Message += ", which leaves the GPU usable"
	case doubtful, nobody:
		finding.Verdict = probes.Unknown
	}
	return finding, rule.blame != nobody
}
