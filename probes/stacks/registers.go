package stacks

const registerCount = 32

// registers holds what is known of a frame's registers. Its fields are exported so that gob carries them to the child.
type registers struct {
	PC uint64
	// Values is indexed by DWARF's register numbers.
	Values [registerCount]uint64
	// Known has a bit for each of the Values that is known.
	Known uint32
}

func (r *registers) set(register, value uint64) {
	r.Values[register] = value
	r.Known |= 1 << register
}

func (r *registers) get(register uint64) (value uint64, known bool) {
	if register >= registerCount || r.Known&(1<<register) == 0 {
		return 0, false
	}
	return r.Values[register], true
}

// isCalleeSaved reports whether a call preserves a register.
func isCalleeSaved(register uint64) bool { return uint64(calleeSavedRegisters)>>register&1 == 1 }
