package stacks

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

const (
	// regFP and regSP are DWARF's numbers for the frame pointer and the stack pointer.
	regFP = 29
	regSP = 31
	// calleeSavedRegisters has a bit for each register that a call preserves: x19 to x29.
	calleeSavedRegisters = 0x7ff << 19
	// callPushesReturnAddress is false because a call leaves its return address in x30, and the callee may store that
	// register anywhere.
	callPushesReturnAddress = false
	// returnAddressMask strips the pointer authentication code from a return address.
	returnAddressMask = 1<<48 - 1
	// pthreadTIDOffset is the offset of the kernel's thread id in glibc's struct pthread.
	pthreadTIDOffset = 0xd0
)

// legacySyscalls is empty, because arm64 has only the newer system calls.
var legacySyscalls map[uint64]syscallInfo

// ptraceRegisters holds the registers in the kernel's order.
type ptraceRegisters unix.PtraceRegs

func (r *ptraceRegisters) byDWARFNumber() registers {
	regs := registers{PC: r.Pc, Known: 1<<32 - 1}
	copy(regs.Values[:], r.Regs[:])
	regs.Values[regSP] = r.Sp
	return regs
}

// restartInterruptedCall can do nothing on arm64, where the result of a call has overwritten its first argument.
func (r *ptraceRegisters) restartInterruptedCall() (changed bool) { return false }

// endsInCall reports whether the eight bytes before a return address end in a call instruction. target is where a
// direct call leads, and 0 for an indirect call.
func endsInCall(code [8]byte, returnAddress uint64) (target uint64, isCall bool) {
	instruction := binary.LittleEndian.Uint32(code[4:])
	if instruction>>26 == 0b100101 { // This is bl, whose other bits are a signed count of instructions.
		return returnAddress - 4 + uint64(int64(int32(instruction<<6))>>4), true
	}
	return 0, instruction&0xfefff000 == 0xd63f0000 // This is blr, plain or authenticated.
}
