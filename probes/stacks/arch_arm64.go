package stacks

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// DWARF's numbers for the registers.
const (
	regFP = 29
	regSP = 31

	// calleeSaved is the set of registers that a call preserves: x19 to x29.
	calleeSaved = 0x7ff << 19
	// callPushes is false: a call leaves its return address in x30, and the callee stores it where it likes.
	callPushes = false
	// addressMask strips the code with which a return address may be authenticated.
	addressMask = 1<<48 - 1
	// pthreadTID is the offset of the kernel's thread id in glibc's struct pthread.
	pthreadTID = 0xd0
)

var legacyCalls map[uint64]callShape

type rawRegisters unix.PtraceRegs

func (r *rawRegisters) dwarf() registers {
	regs := registers{PC: r.Pc, Known: 1<<32 - 1}
	copy(regs.R[:], r.Regs[:])
	regs.R[regSP] = r.Sp
	return regs
}

// undoInterruption can do nothing here: the first argument of an interrupted call is already lost.
func (r *rawRegisters) undoInterruption() bool { return false }

// endsInCall reports whether the eight bytes before a return address end in a call instruction, and
// for a direct call where it leads.
func endsInCall(code [8]byte, ret uint64) (target uint64, ok bool) {
	instruction := binary.LittleEndian.Uint32(code[4:])
	if instruction>>26 == 0b100101 { // bl
		return ret - 4 + uint64(int64(int32(instruction<<6))>>4), true
	}
	return 0, instruction&0xfefff000 == 0xd63f0000 // blr, plain or authenticated
}
