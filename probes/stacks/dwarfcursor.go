package stacks

import "encoding/binary"

// cursor decodes DWARF's numbers from bytes that lie at an address. Reading past the end gives zeros and sets failed.
type cursor struct {
	data []byte
	// address is that of the first byte of data.
	address uint64
	failed  bool
}

func (c *cursor) fail() {
	c.data = nil
	c.failed = true
}

// take returns the next size bytes.
func (c *cursor) take(size uint64) []byte {
	if size > uint64(len(c.data)) {
		c.fail()
		return nil
	}
	taken := c.data[:size]
	c.data = c.data[size:]
	c.address += size
	return taken
}

// block returns bytes that follow their own count.
func (c *cursor) block() []byte { return c.take(c.uleb128()) }

// cString returns the bytes up to the next zero byte.
func (c *cursor) cString() string {
	var text []byte
	for char := c.unsigned(1); char != 0; char = c.unsigned(1) {
		text = append(text, byte(char))
	}
	return string(text)
}

// unsigned decodes a little-endian number of size bytes.
func (c *cursor) unsigned(size uint64) uint64 {
	var word [8]byte
	copy(word[:], c.take(size))
	return binary.LittleEndian.Uint64(word[:])
}

func (c *cursor) signed(size uint64) int64 { return signExtend(c.unsigned(size), 8*int(size)) }

func (c *cursor) uleb128() uint64 {
	value, _ := c.leb128()
	return value
}

func (c *cursor) sleb128() int64 { return signExtend(c.leb128()) }

// leb128 decodes a number that has seven bits in each byte. The top bit of a byte says that another byte follows.
func (c *cursor) leb128() (value uint64, bits int) {
	for {
		next := c.unsigned(1)
		value |= (next & 0x7f) << bits
		bits += 7
		if next < 0x80 {
			return value, bits
		}
	}
}

// signExtend takes the lowest bits of a value for a signed number.
func signExtend(value uint64, bits int) int64 {
	unused := max(64-bits, 0)
	return int64(value<<unused) >> unused
}

// A pointer encoding (DW_EH_PE) has a format in its low four bits, and a base in the next three.
const (
	pointerFormatMask = 0x0f
	pointerAbsolute   = 0x00
	pointerULEB128    = 0x01
	pointerUData2     = 0x02
	pointerUData4     = 0x03
	pointerUData8     = 0x04
	pointerSLEB128    = 0x09
	pointerSData2     = 0x0a
	pointerSData4     = 0x0b
	pointerSData8     = 0x0c

	pointerBaseMask     = 0x70
	pointerPCRelative   = 0x10 // The base is the address of the pointer itself.
	pointerDataRelative = 0x30 // The base is the start of .eh_frame_hdr.
)

// pointer decodes a value in a pointer encoding. Of the bases, it adds only pointerPCRelative.
func (c *cursor) pointer(encoding uint64) uint64 {
	var base uint64
	if encoding&pointerBaseMask == pointerPCRelative {
		base = c.address
	}
	switch encoding & pointerFormatMask {
	case pointerULEB128:
		return base + c.uleb128()
	case pointerUData2:
		return base + c.unsigned(2)
	case pointerUData4:
		return base + c.unsigned(4)
	case pointerAbsolute, pointerUData8, pointerSData8:
		return base + c.unsigned(8)
	case pointerSLEB128:
		return base + uint64(c.sleb128())
	case pointerSData2:
		return base + uint64(c.signed(2))
	case pointerSData4:
		return base + uint64(c.signed(4))
	}
	c.failed = true
	return 0
}
