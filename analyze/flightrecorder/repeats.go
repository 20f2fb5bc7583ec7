package flightrecorder

import "encoding/binary"

// This file saves a fifth of the time of decoding a dump. PyTorch spells out the stack and the sizes of each entry,
// although a training has only a few different ones. A list that has been spelled out before is replaced with a
// reference to it, which pickle's own memo provides.

// firstSlot is the first of the memo's slots that this file uses. PyTorch counts its own slots from 0.
const firstSlot = 1 << 30

// withRepeatsShared returns a pickle with the same content. The argument must have passed checkPlainData.
func withRepeatsShared(data []byte) []byte {
	shared := make([]byte, 0, len(data))
	slots := map[string]uint32{}
	for len(data) > 0 {
		length := constantListLength(data)
		if length == 0 {
			length = instructionLength(data)
			shared = append(shared, data[:length]...)
		} else if slot, isRepeat := slots[string(data[:length])]; isRepeat {
			shared = binary.LittleEndian.AppendUint32(append(shared, 'j'), slot) // LONG_BINGET
		} else {
			slot = firstSlot + uint32(len(slots))
			slots[string(data[:length])] = slot
			shared = append(shared, data[:length]...)
			shared = binary.LittleEndian.AppendUint32(append(shared, 'r'), slot) // LONG_BINPUT
		}
		if instructions[data[0]].effect == stops {
			break
		}
		data = data[length:]
	}
	return shared
}

// constantListLength measures a list at the start of a pickle that holds only references, small numbers and more such
// lists. It returns 0 for anything else. Python itself never writes such a list, since it puts each into the memo.
func constantListLength(data []byte) int {
	depth := 0
	for offset := 0; offset+1 < len(data); {
		switch opcode := data[offset]; {
		case opcode == ']' && data[offset+1] == '(':
			depth++
			offset += len("](")
		case opcode == 'e' && depth > 0:
			depth--
			offset++
			if depth == 0 {
				return offset
			}
		case instructions[opcode].effect == pushesScalar && !instructions[opcode].isLength && depth > 0:
			offset += 1 + instructions[opcode].argumentBytes
		default:
			return 0
		}
	}
	return 0
}
