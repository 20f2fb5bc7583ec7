package stacks

// This file executes call frame information (CFI): the programs in .eh_frame that say, for each instruction, where the
// caller's registers are. Most of them are found relative to the canonical frame address (CFA), which is the caller's
// stack pointer.

// unwindRule leads from the registers of one frame to those of its caller.
type unwindRule struct {
	// functionStart is the address, in the module, of the function that the rule belongs to.
	functionStart uint64
	cfa           valueRule
	registers     [registerCount]valueRule
	// returnRegister is the register that holds the return address.
	returnRegister uint64
	// isSignalFrame means that the caller has made no call, but was interrupted by a signal.
	isSignalFrame bool
}

// valueRule says how to find one value of the calling frame.
type valueRule struct {
	kind       valueRuleKind
	register   uint64
	offset     int64
	expression []byte
}

type valueRuleKind byte

const (
	sameValue          valueRuleKind = iota // The function has not changed the register.
	undefinedValue                          // For the return address, this marks the outermost frame.
	savedAtOffset                           // The value is stored at the CFA plus offset.
	cfaPlusOffset                           // The value is the CFA plus offset.
	registerPlusOffset                      // The value is that of register, plus offset.
	savedAtExpression                       // The value is stored at the result of expression.
	resultOfExpression                      // The value is the result of expression.
)

// These three instructions have their code in the top two bits, and an operand in the other six. All names are
// DWARF's, with "cfa" for "DW_CFA_".
const (
	cfaPrimaryMask = 0xc0
	cfaAdvanceLoc  = 0x40
	cfaOffset      = 0x80
	cfaRestore     = 0xc0
)

// The codes of the other instructions take a whole byte.
const (
	cfaNop              = 0x00
	cfaSetLoc           = 0x01
	cfaAdvanceLoc1      = 0x02
	cfaAdvanceLoc2      = 0x03
	cfaAdvanceLoc4      = 0x04
	cfaOffsetExtended   = 0x05
	cfaRestoreExtended  = 0x06
	cfaUndefined        = 0x07
	cfaSameValue        = 0x08
	cfaRegister         = 0x09
	cfaRememberState    = 0x0a
	cfaRestoreState     = 0x0b
	cfaDefCFA           = 0x0c
	cfaDefCFARegister   = 0x0d
	cfaDefCFAOffset     = 0x0e
	cfaDefCFAExpression = 0x0f
	cfaExpression       = 0x10
	cfaOffsetExtendedSF = 0x11
	cfaDefCFASF         = 0x12
	cfaDefCFAOffsetSF   = 0x13
	cfaValOffset        = 0x14
	cfaValOffsetSF      = 0x15
	cfaValExpression    = 0x16
	cfaNegateRAState    = 0x2d
	cfaGNUArgsSize      = 0x2e
)

const maxRememberedRules = 32

// cfiMachine executes call frame instructions until it has the rule for a target address.
type cfiMachine struct {
	// codeAlignment is the unit in which the instructions advance location.
	codeAlignment uint64
	// dataAlignment is the unit of most offsets in the instructions.
	dataAlignment   int64
	pointerEncoding uint64

	// location is the address from which rule applies.
	location uint64
	target   uint64
	rule     unwindRule
	// initialRule is the rule after the CIE's program, to which the restore instructions go back.
	initialRule unwindRule
	remembered  []unwindRule
}

func (m *cfiMachine) run(code *cursor) {
	for len(code.data) > 0 && m.location <= m.target {
		opcode := code.unsigned(1)
		operand := opcode &^ cfaPrimaryMask
		switch opcode & cfaPrimaryMask {
		case cfaAdvanceLoc:
			m.location += operand * m.codeAlignment
		case cfaOffset:
			m.setRegister(operand, valueRule{kind: savedAtOffset, offset: m.unsignedOffset(code)})
		case cfaRestore:
			m.restoreRegister(operand)
		default:
			m.runExtended(opcode, code)
		}
	}
}

// runExtended executes one instruction whose code takes a whole byte. Go evaluates the calls in a statement from left
// to right, which is the order of the operands.
func (m *cfiMachine) runExtended(opcode uint64, code *cursor) {
	switch opcode {
	case cfaNop, cfaNegateRAState:
	case cfaGNUArgsSize:
		code.uleb128()

	case cfaSetLoc:
		m.location = code.pointer(m.pointerEncoding)
	case cfaAdvanceLoc1:
		m.location += code.unsigned(1) * m.codeAlignment
	case cfaAdvanceLoc2:
		m.location += code.unsigned(2) * m.codeAlignment
	case cfaAdvanceLoc4:
		m.location += code.unsigned(4) * m.codeAlignment

	case cfaOffsetExtended:
		m.setRegister(code.uleb128(), valueRule{kind: savedAtOffset, offset: m.unsignedOffset(code)})
	case cfaOffsetExtendedSF:
		m.setRegister(code.uleb128(), valueRule{kind: savedAtOffset, offset: m.signedOffset(code)})
	case cfaValOffset:
		m.setRegister(code.uleb128(), valueRule{kind: cfaPlusOffset, offset: m.unsignedOffset(code)})
	case cfaValOffsetSF:
		m.setRegister(code.uleb128(), valueRule{kind: cfaPlusOffset, offset: m.signedOffset(code)})
	case cfaRegister:
		m.setRegister(code.uleb128(), valueRule{kind: registerPlusOffset, register: code.uleb128()})
	case cfaExpression:
		m.setRegister(code.uleb128(), valueRule{kind: savedAtExpression, expression: code.block()})
	case cfaValExpression:
		m.setRegister(code.uleb128(), valueRule{kind: resultOfExpression, expression: code.block()})
	case cfaUndefined:
		m.setRegister(code.uleb128(), valueRule{kind: undefinedValue})
	case cfaSameValue:
		m.setRegister(code.uleb128(), valueRule{kind: sameValue})
	case cfaRestoreExtended:
		m.restoreRegister(code.uleb128())

	case cfaRememberState:
		if len(m.remembered) < maxRememberedRules {
			m.remembered = append(m.remembered, m.rule)
		}
	case cfaRestoreState:
		if last := len(m.remembered) - 1; last >= 0 {
			m.rule = m.remembered[last]
			m.remembered = m.remembered[:last]
		}

	case cfaDefCFA:
		m.rule.cfa = valueRule{kind: registerPlusOffset, register: code.uleb128(), offset: int64(code.uleb128())}
	case cfaDefCFASF:
		m.rule.cfa = valueRule{kind: registerPlusOffset, register: code.uleb128(), offset: m.signedOffset(code)}
	case cfaDefCFARegister:
		m.rule.cfa.kind = registerPlusOffset
		m.rule.cfa.register = code.uleb128()
	case cfaDefCFAOffset:
		m.rule.cfa.offset = int64(code.uleb128())
	case cfaDefCFAOffsetSF:
		m.rule.cfa.offset = m.signedOffset(code)
	case cfaDefCFAExpression:
		m.rule.cfa.kind = resultOfExpression
		m.rule.cfa.expression = code.block()

	default:
		code.fail()
	}
}

func (m *cfiMachine) unsignedOffset(code *cursor) int64 {
	return int64(code.uleb128()) * m.dataAlignment
}

func (m *cfiMachine) signedOffset(code *cursor) int64 { return code.sleb128() * m.dataAlignment }

// setRegister ignores the vector registers, whose numbers are higher.
func (m *cfiMachine) setRegister(register uint64, rule valueRule) {
	if register < registerCount {
		m.rule.registers[register] = rule
	}
}

func (m *cfiMachine) restoreRegister(register uint64) {
	if register < registerCount {
		m.rule.registers[register] = m.initialRule.registers[register]
	}
}
