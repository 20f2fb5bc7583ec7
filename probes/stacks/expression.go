package stacks

// binaryOps are the DWARF operators that compilers and linkers put into unwind rules.
var binaryOps = map[uint64]func(a, b uint64) uint64{
	0x1a: func(a, b uint64) uint64 { return a & b },
	0x1c: func(a, b uint64) uint64 { return a - b },
	0x1e: func(a, b uint64) uint64 { return a * b },
	0x22: func(a, b uint64) uint64 { return a + b },
	0x24: func(a, b uint64) uint64 { return a << b },
	0x2a: func(a, b uint64) uint64 {
		if int64(a) >= int64(b) {
			return 1
		}
		return 0
	},
}

// evaluate runs a DWARF expression, as found in the rules of PLT stubs, signal trampolines and
// functions that realign their stack. It starts with cfa on its stack.
func evaluate(expression []byte, cfa uint64, regs *registers, load func(uint64) (uint64, bool)) (uint64, bool) {
	c, stack := cursor{data: expression}, []uint64{cfa}
	for len(c.data) > 0 {
		top, ok := len(stack)-1, true
		switch op := c.unsigned(1); {
		case op == 0x06: // deref
			stack[top], ok = load(stack[top])
		case op >= 0x08 && op <= 0x0f: // const1u, const1s, and so on up to const8s
			if size := uint64(1) << ((op - 0x08) / 2); op%2 == 0 {
				stack = append(stack, c.unsigned(size))
			} else {
				stack = append(stack, uint64(c.signed(size)))
			}
		case op == 0x13 && top > 0: // drop
			stack = stack[:top]
		case op == 0x23: // plus_uconst
			stack[top] += c.uleb()
		case op >= 0x30 && op <= 0x4f: // lit0 to lit31
			stack = append(stack, op-0x30)
		case op >= 0x70 && op <= 0x8f: // breg0 to breg31
			var value uint64
			value, ok = regs.get(op - 0x70)
			stack = append(stack, value+uint64(c.sleb()))
		case binaryOps[op] != nil && top > 0:
			stack = append(stack[:top-1], binaryOps[op](stack[top-1], stack[top]))
		default:
			ok = false
		}
		if !ok {
			return 0, false
		}
	}
	return stack[len(stack)-1], !c.bad
}
