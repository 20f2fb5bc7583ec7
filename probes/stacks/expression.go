package stacks

// These are the DWARF operators that compilers and linkers put into unwind rules. The names are DWARF's, with "op" for
// "DW_OP_".
const (
	opDeref      = 0x06
	opConst1U    = 0x08 // const1s, const2u and so on follow, up to const8s.
	opConst8S    = 0x0f
	opDrop       = 0x13
	opAnd        = 0x1a
	opMinus      = 0x1c
	opMul        = 0x1e
	opPlus       = 0x22
	opPlusUConst = 0x23
	opShl        = 0x24
	opGE         = 0x2a
	opLit0       = 0x30
	opLit31      = 0x4f
	opBreg0      = 0x70
	opBreg31     = 0x8f
)

// wordLoader reads one word of a process's memory.
type wordLoader func(address uint64) (word uint64, ok bool)

// evaluateExpression runs a DWARF expression, as found in the rules of PLT stubs, signal trampolines and functions
// that realign their stack. The expression starts with cfa on its stack of values.
func evaluateExpression(expression []byte, cfa uint64, regs *registers, load wordLoader) (uint64, bool) {
	code := cursor{data: expression}
	stack := []uint64{cfa}
	for len(code.data) > 0 {
		top := len(stack) - 1
		ok := true
		switch op := code.unsigned(1); {
		case op == opDeref:
			stack[top], ok = load(stack[top])
		case op >= opConst1U && op <= opConst8S:
			stack = append(stack, readConstant(op, &code))
		case op == opPlusUConst:
			stack[top] += code.uleb128()
		case op >= opLit0 && op <= opLit31:
			stack = append(stack, op-opLit0)
		case op >= opBreg0 && op <= opBreg31:
			var value uint64
			value, ok = regs.get(op - opBreg0)
			stack = append(stack, value+uint64(code.sleb128()))
		case top == 0: // The remaining operators would leave the stack empty, or need two values.
			ok = false
		case op == opDrop:
			stack = stack[:top]
		default:
			stack[top-1], ok = applyBinary(op, stack[top-1], stack[top])
			stack = stack[:top]
		}
		if !ok {
			return 0, false
		}
	}
	return stack[len(stack)-1], !code.failed
}

// readConstant reads the operand of one of the operators from opConst1U to opConst8S.
func readConstant(op uint64, code *cursor) uint64 {
	size := uint64(1) << ((op - opConst1U) / 2)
	if isSigned := op%2 == 1; isSigned {
		return uint64(code.signed(size))
	}
	return code.unsigned(size)
}

func applyBinary(op, a, b uint64) (result uint64, ok bool) {
	switch op {
	case opAnd:
		return a & b, true
	case opMinus:
		return a - b, true
	case opMul:
		return a * b, true
	case opPlus:
		return a + b, true
	case opShl:
		return a << b, true
	case opGE:
		if int64(a) >= int64(b) {
			return 1, true
		}
		return 0, true
	}
	return 0, false
}
