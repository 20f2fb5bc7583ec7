package stacks

// This file guesses the caller of a frame whose function has no unwind rules, or whose rules need a register that
// /proc does not show. A slot is the address of one word on the stack. A candidate is a slot that holds a return
// address.

const (
	// maxScannedBytes is how far above the stack pointer a return address is looked for.
	maxScannedBytes = 8192 * wordSize
	// maxFunctionSize is the assumed limit on the size of a function that has no unwind rules.
	maxFunctionSize = 8 << 10
)

// guessCaller scans the stack for a frame's return address. Stacks are full of stale return addresses from calls that
// have ended, so a candidate must follow a call of this very function, or else lead on to a chain of callers.
func (u unwinder) guessCaller(frame *frameState) (frameState, stepResult) {
	rule, functionStart := u.space.ruleAt(frame.instruction())
	firstSlot, spKnown := frame.regs.get(regSP)
	if !spKnown {
		firstSlot = frame.regs.Values[regFP]
	}
	var firstPlausible frameState
	result := callerUnknown
	for slot := firstSlot; slot < firstSlot+maxScannedBytes; slot += wordSize {
		word, ok := u.loadWord(slot)
		if !ok {
			break
		}
		returnAddress := word & returnAddressMask
		target, isCall := u.space.callBefore(returnAddress)
		if !isCall {
			continue
		}
		caller := u.callerForSlot(slot, returnAddress, rule, frame)
		caller.guessed = true
		// Without rules the start of a function is not known, but the start cannot be far back.
		callsThisFunction := target == functionStart || rule == nil && frame.regs.PC-target < maxFunctionSize
		if target != 0 && callsThisFunction {
			return caller, callerFound
		}
		chain := u.rateChain(caller, functionStart, slot)
		if chain != chainStale && result == callerUnknown {
			firstPlausible = caller
			result = callerFound
		}
		if chain == chainComplete { // The live frames begin here at the latest, so no better candidate will come.
			break
		}
	}
	return firstPlausible, result
}

// callerForSlot returns the frame's caller on the assumption that slot holds the frame's return address. rule may be
// nil.
func (u unwinder) callerForSlot(slot, returnAddress uint64, rule *unwindRule, frame *frameState) frameState {
	if rule != nil && rule.registers[rule.returnRegister].kind == savedAtOffset {
		cfa := slot - uint64(rule.registers[rule.returnRegister].offset)
		if caller, result := u.applyRule(rule, cfa, frame); result == callerFound {
			return caller
		}
	}
	caller := frameState{regs: registers{PC: returnAddress}, atReturnAddress: true}
	var fp uint64
	var fpKnown bool
	if callPushesReturnAddress {
		caller.regs.set(regSP, slot+wordSize)
		// If the frame pointer still points further out, the function has most likely left that register alone.
		fp, fpKnown = frame.regs.get(regFP)
	} else {
		// In a frame record, the caller's frame pointer lies just below the return address.
		fp, fpKnown = u.loadWord(slot - wordSize)
	}
	if fpKnown && isFurtherOut(fp, slot) {
		caller.regs.set(regFP, fp)
	}
	return caller
}

// isFurtherOut reports whether an address can be that of a frame further out than slot.
func isFurtherOut(address, slot uint64) bool { return address > slot && address-slot < maxScannedBytes }

// chainRating says how far the callers of a candidate could be followed.
type chainRating int

const (
	chainStale     chainRating = iota // The candidate is left over from a call that has ended.
	chainPlausible                    // The chain breaks off, but may be live.
	chainComplete                     // The chain reaches the outermost frame, or is long enough to be live.
)

func plausibleIf(condition bool) chainRating {
	if condition {
		return chainPlausible
	}
	return chainStale
}

// rateChain unwinds from the caller that the candidate in slot suggests. Stale frames often lead into the live ones,
// but then they lead back into the function whose caller we seek, or to the call of that function.
func (u unwinder) rateChain(frame frameState, soughtFunction, slot uint64) chainRating {
	const (
		completeDepth  = 64
		plausibleDepth = 2
		// From recursionDepth on, meeting the sought function again means that the function is recursive.
		recursionDepth = 4
	)
	for depth := range completeDepth {
		rule, functionStart := u.space.ruleAt(frame.instruction())
		fp, fpKnown := frame.regs.get(regFP)
		switch {
		case rule == nil: // Code without rules can be checked only by its frame pointer.
			return plausibleIf(depth >= plausibleDepth || fpKnown && isFurtherOut(fp, slot))
		case functionStart == soughtFunction && depth < recursionDepth:
			return chainStale
		case functionStart == soughtFunction:
			return chainComplete
		}
		caller, result := u.callerByRule(&frame)
		switch result {
		case noCaller:
			return chainComplete
		case callerUnknown:
			needsUnknownFP := rule.cfa.register == regFP && !fpKnown
			return plausibleIf(depth >= plausibleDepth || needsUnknownFP && depth > 0)
		case callerFound:
		}
		target, isCall := u.space.callBefore(caller.regs.PC)
		// A signal handler returns to the kernel's trampoline, which has made no call.
		callerRule, _ := u.space.ruleAt(caller.instruction())
		returnsFromSignal := callerRule != nil && callerRule.isSignalFrame
		if caller.atReturnAddress && !isCall && !returnsFromSignal {
			return chainStale
		}
		if target != 0 && target == soughtFunction {
			return chainStale
		}
		frame = caller
	}
	return chainComplete
}
