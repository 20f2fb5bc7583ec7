package stacks

import (
	"encoding/binary"
	"hash/fnv"
)

const (
	registerCount = 32
	// maxFrames bounds each native and each Python stack.
	maxFrames = 16384
	// scanWords is how far above the stack pointer a return address is looked for.
	scanWords = 8192
	// nearby bounds the size of a function that has no unwind rules.
	nearby = 8 << 10
	// maxGuesses bounds the scans of one stack.
	maxGuesses = 32
	// maxHashed bounds the bytes of a frame that go into Frame.Locals.
	maxHashed = 2048
)

// registers holds what is known of a frame's registers, by their DWARF numbers.
type registers struct {
	PC    uint64
	R     [registerCount]uint64
	Known uint32
}

func (r *registers) set(n, value uint64) { r.R[n], r.Known = value, r.Known|1<<n }

func (r *registers) get(n uint64) (uint64, bool) {
	if n >= registerCount || r.Known&(1<<n) == 0 {
		return 0, false
	}
	return r.R[n], true
}

// activation is a native frame during the walk.
type activation struct {
	registers
	// called means that PC is a return address, which may lie just past the end of its function.
	called  bool
	guessed bool
}

func (a *activation) instruction() uint64 {
	if a.called {
		return a.PC - 1
	}
	return a.PC
}

type outcome int

const (
	found outcome = iota
	outermost
	lost
)

// unwinder walks one thread's stack.
type unwinder struct {
	space  *space
	thread *CapturedThread
}

func (u *unwinder) load(address uint64) (uint64, bool) {
	var word [8]byte
	stack := u.thread.Stack
	if at := address - u.thread.Regs.R[regSP]; at < uint64(len(stack)) && uint64(len(stack))-at >= 8 {
		copy(word[:], stack[at:])
	} else if !u.space.memory.read(address, word[:]) {
		return 0, false
	}
	return binary.LittleEndian.Uint64(word[:]), true
}

// walk returns the thread's frames, innermost first, still without names.
func (u *unwinder) walk() (frames []Frame, modules []*module) {
	frame, guesses := activation{registers: u.thread.Regs}, 0
	for frame.PC != 0 && len(frames) < maxFrames {
		caller, result := u.caller(&frame)
		if result == lost && guesses < maxGuesses {
			caller, result = u.guess(&frame)
			guesses++
		}
		where := u.space.locate(frame.instruction())
		frames = append(frames, Frame{
			Native: true, File: where.path, Offset: where.address, Guessed: frame.guessed,
			Locals: u.hash(&frame, caller.R[regSP]),
		})
		modules = append(modules, where.module)
		if result != found {
			break
		}
		frame = caller
	}
	return frames, modules
}

func (u *unwinder) hash(frame *activation, end uint64) uint64 {
	var data []byte
	for n := range uint64(registerCount) {
		if value, known := frame.get(n); known && calleeSaved>>n&1 == 1 {
			data = binary.LittleEndian.AppendUint64(data, value)
		}
	}
	if sp, known := frame.get(regSP); known && end > sp {
		for at := end - min(end-sp, maxHashed); at < end; at += 8 { // scalars lie near the top
			word, _ := u.load(at)
			data = binary.LittleEndian.AppendUint64(data, word)
		}
	}
	sum := fnv.New64a()
	sum.Write(data)
	return sum.Sum64()
}

// caller applies the unwind rule of frame's function.
func (u *unwinder) caller(frame *activation) (activation, outcome) {
	rule, _ := u.space.rule(frame.instruction())
	if rule == nil {
		return activation{}, lost
	}
	if rule.saved[rule.returnAddress].kind == undefined {
		return activation{}, outermost
	}
	cfa, ok := u.resolve(rule.cfa, 0, &frame.registers)
	if fp, known := frame.get(regFP); !ok && known && !callPushes && rule.saved[regFP].kind == atOffset {
		// After a guess the stack pointer is unknown, but the frame pointer points at its own saved value.
		cfa, ok = fp-uint64(rule.saved[regFP].offset), true
	}
	if !ok {
		return activation{}, lost
	}
	return u.apply(rule, cfa, frame)
}

func (u *unwinder) apply(rule *unwindRule, cfa uint64, frame *activation) (activation, outcome) {
	caller := activation{called: !rule.signal}
	caller.set(regSP, cfa)
	for n := range uint64(registerCount) {
		where := rule.saved[n]
		if where.kind == unchanged && (calleeSaved>>n&1 == 1 || n == rule.returnAddress && !frame.called) {
			where = place{kind: inRegister, register: n}
		}
		if value, ok := u.resolve(where, cfa, &frame.registers); ok {
			caller.set(n, value)
		}
	}
	pc, ok := caller.get(rule.returnAddress)
	caller.PC = pc & addressMask
	switch {
	case ok && pc == 0:
		return activation{}, outermost
	case !ok, !u.space.locate(caller.PC).executable, !rule.signal && cfa < frame.R[regSP]:
		return activation{}, lost
	case frame.called && cfa == frame.R[regSP]: // only a leaf can do without a frame
		return activation{}, lost
	}
	return caller, found
}

func (u *unwinder) resolve(where place, cfa uint64, regs *registers) (uint64, bool) {
	switch where.kind {
	case atOffset:
		return u.load(cfa + uint64(where.offset))
	case isOffset:
		return cfa + uint64(where.offset), true
	case inRegister:
		value, ok := regs.get(where.register)
		return value + uint64(where.offset), ok
	case isExpression:
		return evaluate(where.expression, cfa, regs, u.load)
	case atExpression:
		if address, ok := evaluate(where.expression, cfa, regs, u.load); ok {
			return u.load(address)
		}
	case unchanged, undefined:
	}
	return 0, false
}

// guess scans the stack for the caller of a frame whose function has no unwind rules, or whose rules
// need a register that /proc does not show. Stacks are full of stale return addresses, so a candidate
// must be a call of this very function, or else lead on to a chain of callers.
func (u *unwinder) guess(frame *activation) (activation, outcome) {
	rule, function := u.space.rule(frame.instruction())
	start, known := frame.get(regSP)
	if !known {
		start = frame.R[regFP]
	}
	best, result := activation{}, lost
	for slot := start; slot < start+8*scanWords; slot += 8 {
		word, ok := u.load(slot)
		if !ok {
			break
		}
		target, isReturn := u.space.callBefore(word & addressMask)
		if !isReturn {
			continue
		}
		caller := u.callerAt(slot, word&addressMask, rule, frame)
		caller.guessed = true
		// Without rules a function's start is not known, but it cannot be far back.
		if target != 0 && (target == function || rule == nil && frame.PC-target < nearby) {
			return caller, found
		}
		chain := u.follow(caller, function, slot)
		if chain != stale && result == lost {
			best, result = caller, found
		}
		if chain == sound { // live frames begin here at the latest, so no better candidate will come
			break
		}
	}
	return best, result
}

// callerAt returns the caller if the return address is the one in slot.
func (u *unwinder) callerAt(slot, pc uint64, rule *unwindRule, frame *activation) activation {
	if rule != nil && rule.saved[rule.returnAddress].kind == atOffset {
		if caller, result := u.apply(rule, slot-uint64(rule.saved[rule.returnAddress].offset), frame); result == found {
			return caller
		}
	}
	caller := activation{registers: registers{PC: pc}, called: true}
	if callPushes {
		caller.set(regSP, slot+8)
		if fp, known := frame.get(regFP); known && above(fp, slot) { // then it was most likely left alone
			caller.set(regFP, fp)
		}
	} else if fp, ok := u.load(slot - 8); ok && above(fp, slot) { // a frame record
		caller.set(regFP, fp)
	}
	return caller
}

// above reports whether address can be that of a frame further out than slot.
func above(address, slot uint64) bool { return address > slot && address-slot < 8*scanWords }

// chain is how far the callers of a candidate could be followed.
type chain int

const (
	stale chain = iota
	broken
	sound
)

func brokenIf(plausible bool) chain {
	if plausible {
		return broken
	}
	return stale
}

// follow unwinds from a candidate whose return address lay in slot. Stale frames often lead into the
// live ones, but then they lead back into function, or to its call.
func (u *unwinder) follow(frame activation, function, slot uint64) chain {
	const enough, atLeast, recursion = 64, 2, 4
	for depth := range enough {
		rule, start := u.space.rule(frame.instruction())
		fp, framed := frame.get(regFP)
		switch {
		case rule == nil: // code without rules can only be checked by its frame pointer
			return brokenIf(depth >= atLeast || framed && above(fp, slot))
		case start == function && depth < recursion:
			return stale
		case start == function:
			return sound
		}
		caller, result := u.caller(&frame)
		switch result {
		case outermost:
			return sound
		case lost:
			blind := rule.cfa.register == regFP && !framed // it needs the missing register too
			return brokenIf(depth >= atLeast || blind && depth > 0)
		case found:
		}
		target, isReturn := u.space.callBefore(caller.PC)
		if next, _ := u.space.rule(caller.instruction()); !isReturn && caller.called && (next == nil || !next.signal) {
			return stale
		}
		if target != 0 && target == function {
			return stale
		}
		frame = caller
	}
	return sound
}
