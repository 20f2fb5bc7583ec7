package gpu

import (
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
)

// This file interprets the Xids whose meaning depends on the text of their line in the kernel's log. The rules follow
// the workflows in NVIDIA's Xid catalogue. An event from NVML has only the number, so its line is empty.

var (
	linkRegisters  = lazy.Compile(`on link \d+ ?\(((?:0x[0-9a-fA-F]+(?:, *)?)+)\)`)
	trainingFailed = lazy.Compile(`NVLink: [Ff]ailed to train link`)
	fatalLinkError = lazy.Compile(`, (\S+) +Fatal +XC\d(?:.*?\((0x[0-9a-fA-F]+))?`)
	resetRequired  = lazy.Compile(`to 0x[0-9a-f]+ \((?:GPU Reset|Node Reboot) Required\)`)
)

// xid74Bits classifies the bits of the registers in the line of an Xid 74, by the index of the register.
// Any other bit is a side effect of another error, or matters only if it keeps coming back.
var xid74Bits = map[int]struct {
	harmless uint64
	broken   uint64
}{
	0: {harmless: bits(0, 23, 30), broken: bits(8, 9, 12, 16, 17, 21, 22, 24, 28)},
	3: {broken: bits(18)},
	4: {harmless: bits(20, 23, 26, 29)},
}

func bits(positions ...int) (mask uint64) {
	for _, position := range positions {
		mask |= 1 << position
	}
	return mask
}

// blameForXid74 goes by the registers, since the line says "fatal error" even for the harmless bits.
func blameForXid74(line string) blame {
	if trainingFailed.Matches(line) {
		return hardware
	}
	match := linkRegisters().FindStringSubmatch(line)
	if match == nil {
		return doubtful
	}
	var harmless uint64
	var other uint64
	for index, text := range strings.Split(match[1], ",") {
		register, _ := strconv.ParseUint(strings.TrimSpace(text), 0, 64)
		if register&xid74Bits[index].broken != 0 {
			return hardware
		}
		harmless |= register & xid74Bits[index].harmless
		other |= register &^ xid74Bits[index].harmless
	}
	if harmless != 0 && other == 0 {
		return nobody
	}
	return doubtful
}

// ignoredLinkEvents are the subcodes of a link event that the catalogue says to ignore, although the
// line calls the event fatal.
var ignoredLinkEvents = []uint64{38, 40}

// blameForNVLink5 reads the line of an Xid from 144 to 150.
func blameForNVLink5(line string) blame {
	match := fatalLinkError().FindStringSubmatch(line)
	if match == nil {
		return doubtful
	}
	interruptInfo, _ := strconv.ParseUint(match[2], 0, 64)
	subcode := interruptInfo >> 20 & 0x3f
	if strings.HasPrefix(match[1], "NETIR_LINK_") && slices.Contains(ignoredLinkEvents, subcode) {
		return doubtful
	}
	return hardware
}

// blameForRecovery reads the line of an Xid 154.
func blameForRecovery(line string) blame {
	if resetRequired.Matches(line) {
		return hardware
	}
	return nobody
}
