package stacks

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// DWARF's numbers for the registers.
const (
	regFP = 6
	regSP = 7

	// calleeSaved is the set of registers that a call preserves: rbx, rbp and r12 to r15.
	calleeSaved = 1<<3 | 1<<6 | 0xf<<12
	// callPushes says that a call leaves its return address on top of the stack.
	callPushes  = true
	addressMask = ^uint64(0)
	// pthreadTID is the offset of the kernel's thread id in glibc's struct pthread.
	pthreadTID = 0x2d0
)

// legacyCalls are the blocking system calls that newer architectures lack.
var legacyCalls = map[uint64]callShape{
	unix.SYS_OPEN: {"open", pathFirst}, unix.SYS_STAT: {"stat", pathFirst}, unix.SYS_LSTAT: {"stat", pathFirst},
	unix.SYS_ACCESS: {"access", pathFirst}, unix.SYS_MKDIR: {"mkdir", pathFirst},
	unix.SYS_RENAME: {"rename", pathFirst}, unix.SYS_UNLINK: {"unlink", pathFirst},
	unix.SYS_READLINK: {"readlink", pathFirst},
	unix.SYS_POLL:     {"poll", pollList}, unix.SYS_SELECT: {"select", selectSet},
	unix.SYS_EPOLL_WAIT: {"epoll_wait", noFile}, unix.SYS_PAUSE: {"pause", noFile},
}

type rawRegisters unix.PtraceRegs

func (r *rawRegisters) dwarf() registers {
	return registers{PC: r.Rip, Known: 1<<16 - 1, R: [registerCount]uint64{
		r.Rax, r.Rdx, r.Rcx, r.Rbx, r.Rsi, r.Rdi, r.Rbp, r.Rsp,
		r.R8, r.R9, r.R10, r.R11, r.R12, r.R13, r.R14, r.R15,
	}}
}

// undoInterruption reports whether it changed the registers. The kernel resumes most calls after a
// halt, but these few fail with EINTR. Marking them ERESTARTNOHAND makes it resume them too.
func (r *rawRegisters) undoInterruption() bool {
	const restartUnlessHandled = 514
	if -r.Rax != uint64(unix.EINTR) {
		return false
	}
	switch r.Orig_rax {
	case unix.SYS_EPOLL_WAIT, unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_PWAIT2, unix.SYS_SEMOP, unix.SYS_SEMTIMEDOP,
		unix.SYS_RT_SIGTIMEDWAIT, unix.SYS_IO_GETEVENTS, unix.SYS_ACCEPT, unix.SYS_ACCEPT4,
		unix.SYS_READ, unix.SYS_RECVFROM, unix.SYS_RECVMSG, unix.SYS_WRITE, unix.SYS_SENDTO, unix.SYS_SENDMSG:
		r.Rax = ^uint64(restartUnlessHandled - 1)
		return true
	}
	return false
}

// endsInCall reports whether the eight bytes before a return address end in a call instruction, and
// for a direct call where it leads.
func endsInCall(code [8]byte, ret uint64) (target uint64, ok bool) {
	if code[3] == 0xe8 {
		return ret + uint64(int32(binary.LittleEndian.Uint32(code[4:]))), true
	}
	for _, length := range []int{2, 3, 4, 6, 7} { // the forms of ff /2
		if at := len(code) - length; code[at] == 0xff && code[at+1]>>3&7 == 2 {
			return 0, true
		}
	}
	return 0, false
}
