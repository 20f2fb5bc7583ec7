package stacks

import (
	"debug/elf"
	"encoding/binary"
	"sort"
	"strings"
)

// This file reads call frame information: the tables in .eh_frame that say, for each instruction,
// where the caller's registers are. The format is DWARF 5, section 6.4, with the pointer encodings of
// the Linux Standard Base.

const maxEntrySize = 1 << 20

// placeKind says how a value of the calling frame is found.
type placeKind byte

const (
	unchanged    placeKind = iota
	undefined              // for the return address: this is the outermost frame
	atOffset               // stored at the CFA plus offset
	isOffset               // equal to the CFA plus offset
	inRegister             // equal to register plus offset
	atExpression           // stored at the expression's result
	isExpression           // equal to the expression's result
)

type place struct {
	kind       placeKind
	register   uint64
	offset     int64
	expression []byte
}

// unwindRule leads from one frame to its caller. The CFA is the caller's stack pointer.
type unwindRule struct {
	function      uint64 // where the function starts
	cfa           place
	saved         [registerCount]place
	returnAddress uint64 // the register that holds it
	signal        bool   // the caller was interrupted, and made no call
}

// cursor decodes bytes that lie at an address. Reading past the end sets bad and gives zeros.
type cursor struct {
	data    []byte
	address uint64
	bad     bool
}

func (c *cursor) take(n uint64) []byte {
	if n > uint64(len(c.data)) {
		c.data, c.bad = nil, true
		return nil
	}
	taken := c.data[:n]
	c.data, c.address = c.data[n:], c.address+n
	return taken
}

func (c *cursor) unsigned(size uint64) uint64 {
	var b [8]byte
	copy(b[:], c.take(size))
	return binary.LittleEndian.Uint64(b[:])
}

func (c *cursor) signed(size uint64) int64 {
	unused := 64 - 8*size
	return int64(c.unsigned(size)<<unused) >> unused
}

func (c *cursor) leb() (value uint64, bits int) {
	for {
		b := c.unsigned(1)
		value, bits = value|b&0x7f<<bits, bits+7
		if b < 0x80 {
			return value, bits
		}
	}
}

func (c *cursor) uleb() uint64 {
	value, _ := c.leb()
	return value
}

func (c *cursor) sleb() int64 {
	value, bits := c.leb()
	unused := max(64-bits, 0)
	return int64(value<<unused) >> unused
}

// pointer decodes a value in a DW_EH_PE encoding.
func (c *cursor) pointer(encoding uint64) (value uint64) {
	const relativeToItself = 0x10
	if encoding&0x70 == relativeToItself {
		value = c.address
	}
	switch format := encoding & 0xf; format {
	case 0:
		return value + c.unsigned(8)
	case 1:
		return value + c.uleb()
	case 2, 3, 4:
		return value + c.unsigned(1<<(format-1))
	case 9:
		return value + uint64(c.sleb())
	case 10, 11, 12:
		return value + uint64(c.signed(1<<(format-9)))
	}
	c.bad = true
	return 0
}

// rule returns the unwind rule for the instruction at address, or nil.
func (m *module) rule(address uint64) *unwindRule {
	m.mu.Lock()
	defer m.mu.Unlock()
	rule, known := m.rules[address]
	if !known {
		if entry, ok := m.findEntry(address); ok {
			rule = m.parseEntry(entry, address)
		}
		m.rules[address] = rule
	}
	return rule
}

// findEntry searches .eh_frame_hdr for the last function that starts at or before address.
func (m *module) findEntry(address uint64) (uint64, bool) {
	const pairsOfInt32 = 0x3b // the only encoding that linkers write
	for _, segment := range m.elf.Progs {
		if segment.Type != elf.PT_GNU_EH_FRAME {
			continue
		}
		base := segment.Vaddr
		c := cursor{data: m.bytesAt(base, 32), address: base}
		version, frameEncoding, countEncoding, tableEncoding := c.unsigned(1), c.unsigned(1), c.unsigned(1), c.unsigned(1)
		c.pointer(frameEncoding)
		count := min(c.pointer(countEncoding), 1<<30)
		if c.bad || version != 1 || tableEncoding != pairsOfInt32 {
			return 0, false
		}
		row := func(i int) (start, entry uint64) {
			pair := cursor{data: m.bytesAt(c.address+8*uint64(i), 8)}
			return base + uint64(pair.signed(4)), base + uint64(pair.signed(4))
		}
		if i := sort.Search(int(count), func(i int) bool { start, _ := row(i); return start > address }); i > 0 {
			_, entry := row(i - 1)
			return entry, true
		}
	}
	return 0, false
}

// entry returns the body of the CIE or FDE at address.
func (m *module) entry(address uint64) *cursor {
	length := (&cursor{data: m.bytesAt(address, 4)}).unsigned(4)
	return &cursor{data: m.bytesAt(address+4, min(length, maxEntrySize)), address: address + 4}
}

func (m *module) parseEntry(entry, address uint64) *unwindRule {
	fde := m.entry(entry)
	cie := m.entry(entry + 4 - fde.unsigned(4))
	cie.take(5) // its id and version
	var augmentation []byte
	for b := cie.unsigned(1); b != 0; b = cie.unsigned(1) {
		augmentation = append(augmentation, byte(b))
	}
	p := program{codeUnit: cie.uleb(), dataUnit: cie.sleb(), target: address}
	p.rule.returnAddress = cie.uleb()

	letters, sized := strings.CutPrefix(string(augmentation), "z")
	if sized {
		extra := cursor{data: cie.take(cie.uleb())}
		for _, letter := range letters {
			switch letter {
			case 'R':
				p.encoding = extra.unsigned(1)
			case 'P':
				extra.pointer(extra.unsigned(1))
			case 'L':
				extra.take(1)
			case 'S':
				p.rule.signal = true
			}
		}
	}
	p.rule.function = fde.pointer(p.encoding)
	size := fde.pointer(p.encoding & 0xf)
	if sized {
		fde.take(fde.uleb())
	}
	if address-p.rule.function >= size || p.rule.returnAddress >= registerCount {
		return nil
	}
	p.location = p.rule.function
	p.run(cie)
	p.initial = p.rule
	p.run(fde)
	if cie.bad || fde.bad {
		return nil
	}
	return &p.rule
}

// program executes call frame instructions up to a target address.
type program struct {
	codeUnit, encoding uint64
	dataUnit           int64
	location, target   uint64
	rule, initial      unwindRule
	remembered         []unwindRule
}

func (p *program) save(register uint64, where place) {
	if register < registerCount { // the others are vector registers
		p.rule.saved[register] = where
	}
}

func (p *program) restore(register uint64) { p.save(register, p.initial.saved[register%registerCount]) }

func (p *program) run(c *cursor) {
	for len(c.data) > 0 && p.location <= p.target {
		switch op := c.unsigned(1); op >> 6 {
		case 1: // advance_loc
			p.location += op & 0x3f * p.codeUnit
		case 2: // offset
			p.save(op&0x3f, place{kind: atOffset, offset: int64(c.uleb()) * p.dataUnit})
		case 3: // restore
			p.restore(op & 0x3f)
		default:
			p.extended(op, c)
		}
	}
}

func (p *program) extended(op uint64, c *cursor) {
	const maxRemembered = 32
	switch op {
	case 0x00, 0x2d: // nop, negate_ra_state
	case 0x01: // set_loc
		p.location = c.pointer(p.encoding)
	case 0x02, 0x03, 0x04: // advance_loc1, 2 and 4
		p.location += c.unsigned(1<<(op-2)) * p.codeUnit
	case 0x05: // offset_extended
		p.save(c.uleb(), place{kind: atOffset, offset: int64(c.uleb()) * p.dataUnit})
	case 0x06: // restore_extended
		p.restore(c.uleb())
	case 0x07: // undefined
		p.save(c.uleb(), place{kind: undefined})
	case 0x08: // same_value
		p.save(c.uleb(), place{})
	case 0x09: // register
		p.save(c.uleb(), place{kind: inRegister, register: c.uleb()})
	case 0x0a: // remember_state
		if len(p.remembered) < maxRemembered {
			p.remembered = append(p.remembered, p.rule)
		}
	case 0x0b: // restore_state
		if last := len(p.remembered) - 1; last >= 0 {
			p.rule, p.remembered = p.remembered[last], p.remembered[:last]
		}
	case 0x0c: // def_cfa
		p.rule.cfa = place{kind: inRegister, register: c.uleb(), offset: int64(c.uleb())}
	case 0x0d: // def_cfa_register
		p.rule.cfa.kind, p.rule.cfa.register = inRegister, c.uleb()
	case 0x0e: // def_cfa_offset
		p.rule.cfa.offset = int64(c.uleb())
	case 0x0f: // def_cfa_expression
		p.rule.cfa.kind, p.rule.cfa.expression = isExpression, c.take(c.uleb())
	case 0x10: // expression
		p.save(c.uleb(), place{kind: atExpression, expression: c.take(c.uleb())})
	case 0x11: // offset_extended_sf
		p.save(c.uleb(), place{kind: atOffset, offset: c.sleb() * p.dataUnit})
	case 0x12: // def_cfa_sf
		p.rule.cfa = place{kind: inRegister, register: c.uleb(), offset: c.sleb() * p.dataUnit}
	case 0x13: // def_cfa_offset_sf
		p.rule.cfa.offset = c.sleb() * p.dataUnit
	case 0x14: // val_offset
		p.save(c.uleb(), place{kind: isOffset, offset: int64(c.uleb()) * p.dataUnit})
	case 0x15: // val_offset_sf
		p.save(c.uleb(), place{kind: isOffset, offset: c.sleb() * p.dataUnit})
	case 0x16: // val_expression
		p.save(c.uleb(), place{kind: isExpression, expression: c.take(c.uleb())})
	case 0x2e: // GNU_args_size
		c.uleb()
	default:
		c.data, c.bad = nil, true
	}
}
