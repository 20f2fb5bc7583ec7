package stacks

// These functions decode CPython's line tables. Each takes the offset of an instruction in bytes, and
// returns its line relative to the first line of the code object.

// lineIn39 reads pairs of an address step and a line step, where each pair starts a range.
func lineIn39(table []byte, offset int) (line int) {
	for address := 0; len(table) >= 2; table = table[2:] {
		if address += int(table[0]); address > offset {
			break
		}
		line += int(int8(table[1]))
	}
	return line
}

// lineIn310 reads pairs of a length and a line step, where each pair covers a range.
func lineIn310(table []byte, offset int) (line int) {
	const noLine = -128
	for end := 0; len(table) >= 2 && end <= offset; table = table[2:] {
		end += int(table[0])
		if step := int8(table[1]); step != noLine {
			line += int(step)
		}
	}
	return line
}

// lineIn311 reads the location table of 3.11 and later. An entry starts with a byte that has its top
// bit set, four bits for its form, and three for the number of instructions that it covers.
func lineIn311(table []byte, offset int) (line int) {
	end := 0
	for i, head := range table {
		if head < 0x80 {
			continue
		}
		if end > offset {
			break
		}
		end += 2 * int(head&7+1)
		switch form := head >> 3 & 15; form {
		case 11, 12:
			line += int(form - 10)
		case 13, 14:
			line += signedVarint(table[i+1:])
		}
	}
	return line
}

// signedVarint reads six bits from each byte. The lowest bit of the whole is the sign.
func signedVarint(data []byte) int {
	value := 0
	for i, b := range data[:min(len(data), 6)] {
		value |= int(b&63) << (6 * i)
		if b&64 == 0 {
			break
		}
	}
	if value&1 == 1 {
		return -(value >> 1)
	}
	return value >> 1
}
