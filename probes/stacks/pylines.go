package stacks

// The functions in this file decode CPython's line tables. Each takes the offset of an instruction in bytes, and
// returns the instruction's line relative to the first line of the code object.

// instructionSize is the size of a bytecode instruction.
const instructionSize = 2

// lineIn39 reads co_lnotab: pairs of an address step and a line step, where each pair starts a range.
func lineIn39(table []byte, offset int) (line int) {
	rangeStart := 0
	for ; len(table) >= 2; table = table[2:] {
		rangeStart += int(table[0])
		if rangeStart > offset {
			break
		}
		line += int(int8(table[1]))
	}
	return line
}

// lineIn310 reads co_linetable: pairs of a length and a line step, where each pair covers a range.
func lineIn310(table []byte, offset int) (line int) {
	const noLine = -128
	rangeEnd := 0
	for ; len(table) >= 2 && rangeEnd <= offset; table = table[2:] {
		rangeEnd += int(table[0])
		if step := int8(table[1]); step != noLine {
			line += int(step)
		}
	}
	return line
}

// lineIn311 reads the location table of 3.11 and later. Only the first byte of an entry has its top bit set. That byte
// has four bits for the entry's form, and three for the number of instructions that the entry covers.
func lineIn311(table []byte, offset int) (line int) {
	// The other forms stay on the same line.
	const (
		oneLineOn  = 11
		twoLinesOn = 12
		noColumns  = 13
		longForm   = 14
	)
	rangeEnd := 0
	for i, first := range table {
		if first < 0x80 {
			continue
		}
		if rangeEnd > offset {
			break
		}
		rangeEnd += instructionSize * int(first&7+1)
		switch first >> 3 & 15 {
		case oneLineOn:
			line++
		case twoLinesOn:
			line += 2
		case noColumns, longForm:
			line += signedVarint(table[i+1:])
		}
	}
	return line
}

// signedVarint reads six bits from each byte, whose seventh bit says that another byte follows. The lowest bit of the
// whole number is the sign.
func signedVarint(data []byte) int {
	const maxBytes = 6
	value := 0
	for i, next := range data[:min(len(data), maxBytes)] {
		value |= int(next&63) << (6 * i)
		if next&64 == 0 {
			break
		}
	}
	if value&1 == 1 {
		return -(value >> 1)
	}
	return value >> 1
}
