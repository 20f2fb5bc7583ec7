package stacks

import (
	"encoding/binary"
	"slices"
	"strings"
)

// The memory may be corrupt, or may change while it is read, so every search has a bound.
const (
	// maxItems bounds the entries that are searched in a tuple or a dict.
	maxItems = 1024
	// maxBases bounds the base classes that are followed.
	maxBases = 32
	// maxStrLength and maxExceptionLength count characters.
	maxStrLength       = 4096
	maxExceptionLength = 900
	maxClassNameLength = 200
)

// objectReader reads simple Python objects from outside. An object is known by its address, and the address 0 stands
// for an object that is missing. Every method but decodeStr accepts 0, and an object of the wrong type.
//
// The constants that are passed to field are named after CPython's fields. They count from the end of an object's
// header, and so are the same with and without the GIL.
type objectReader struct {
	layout *pythonLayout
	memory *remoteMemory
}

// field reads the word at an offset behind the header of an object.
func (r objectReader) field(object, offset uint64) uint64 {
	if object == 0 {
		return 0
	}
	return r.memory.u64(object + r.layout.object.size + offset)
}

// classOf reads ob_type, which is the last word of an object's header.
func (r objectReader) classOf(object uint64) uint64 {
	if object == 0 {
		return 0
	}
	return r.memory.u64(object + r.layout.object.size - wordSize)
}

// className returns the name of a class without the name of its module.
func (r objectReader) className(class uint64) string {
	const tpName = 8
	if class == 0 {
		return ""
	}
	name := r.memory.cString(r.field(class, tpName), maxClassNameLength)
	return name[strings.LastIndexByte(name, '.')+1:]
}

// isInstance reports whether the object's class, or one of its base classes, has this name.
func (r objectReader) isInstance(object uint64, name string) bool {
	const tpBase = 240
	class := r.classOf(object)
	for n := 0; class != 0 && n < maxBases; n++ {
		if r.className(class) == name {
			return true
		}
		class = r.field(class, tpBase)
	}
	return false
}

// str returns the value of a str, or "".
func (r objectReader) str(object uint64) string {
	if !r.isInstance(object, "str") {
		return ""
	}
	return r.decodeStr(object)
}

// decodeStr returns the value of an object that must be a str. If the object cannot be a str, the memory has failed.
func (r objectReader) decodeStr(object uint64) string {
	// The bit fields are "interned", which is skipped here, and then "kind", "compact" and "ascii".
	state := r.memory.u32(object+r.layout.str.state) >> 2
	if r.layout.freeThreaded && r.layout.minor >= 14 { // There "interned" takes a whole byte.
		state >>= 6
	}
	charSize := uint64(state & 7)
	isCompact := state&8 != 0
	isASCII := state&16 != 0
	if charSize != 1 && charSize != 2 && charSize != 4 {
		r.memory.failed = true
		return ""
	}
	start := object + r.layout.str.compactData
	switch {
	case !isCompact: // The object belongs to a subclass of str.
		start = r.memory.u64(start)
	case isASCII:
		start = object + r.layout.str.asciiData
	}
	data := make([]byte, charSize*min(r.memory.u64(object+r.layout.object.size), maxStrLength))
	r.memory.read(start, data)
	// CPython stores whole code points of one fixed size, so two-byte characters are not UTF-16.
	var text strings.Builder
	for char := range slices.Chunk(data, int(charSize)) {
		var codePoint [4]byte
		copy(codePoint[:], char)
		text.WriteRune(rune(binary.LittleEndian.Uint32(codePoint[:])))
	}
	return text.String()
}

// smallInt returns the value of an int from 0 up to 2^30, which CPython stores in a single digit.
func (r objectReader) smallInt(object uint64) (value int, ok bool) {
	if !r.isInstance(object, "int") {
		return 0, false
	}
	// Before 3.12, the first field is the count of digits, with the sign of the number.
	sizeAndSign := r.field(object, 0)
	zero := uint64(0)
	onePositiveDigit := uint64(1)
	if r.layout.minor >= 12 { // The count of digits stands above two bits for the sign and one flag.
		const flag = 4
		sizeAndSign &^= flag
		zero = 1
		onePositiveDigit = 1 << 3
	}
	switch sizeAndSign {
	case zero:
		return 0, true
	case onePositiveDigit:
		return int(r.memory.u32(object + r.layout.object.size + wordSize)), true
	}
	return 0, false
}

// tuple returns the items of a tuple.
func (r objectReader) tuple(object uint64) (items []uint64) {
	if !r.isInstance(object, "tuple") {
		return nil
	}
	for i := range min(r.field(object, 0), maxItems) {
		items = append(items, r.memory.u64(object+r.layout.object.tupleItems+wordSize*i))
	}
	return items
}

// local returns the value of a frame's local variable.
func (r objectReader) local(frame uint64, name string) uint64 {
	for i, candidate := range r.variableNames(frame) {
		if r.str(candidate) != name {
			continue
		}
		value := r.frameSlot(frame, uint64(i))
		if r.isInstance(value, "cell") { // An inner function uses the variable too.
			return r.field(value, 0)
		}
		return value
	}
	return 0
}

// variableNames returns the str objects that name a frame's local variables.
func (r objectReader) variableNames(frame uint64) []uint64 {
	code := r.memory.u64(frame+r.layout.frame.code) &^ referenceTagBits
	return r.tuple(r.memory.u64(code + r.layout.code.localNames))
}

// variableCount returns the number of a frame's local variables.
func (r objectReader) variableCount(frame uint64) uint64 { return uint64(len(r.variableNames(frame))) }

// frameSlot returns the object in one of a frame's slots. The variables come first, and the stack of values follows.
func (r objectReader) frameSlot(frame, index uint64) uint64 {
	return r.memory.u64(frame+r.layout.frame.locals+wordSize*index) &^ referenceTagBits
}

// findKey searches a PyDictKeysObject. It returns the position of the key, or -1, and the value that the table itself
// has for the key.
func (r objectReader) findKey(table uint64, key string) (position int, value uint64) {
	if table == 0 {
		return -1, 0
	}
	firstKey, entrySize, count := r.dictEntries(table)
	for i := range min(count, maxItems) {
		keyField := firstKey + i*entrySize
		if r.str(r.memory.u64(keyField)) == key {
			return int(i), r.memory.u64(keyField + wordSize)
		}
	}
	return -1, 0
}

// dictEntries locates the entries of a PyDictKeysObject, which follow its header and its array of indices. An entry is
// a hash, a key and a value. From 3.11 on, a table whose keys are all strings has no hashes.
func (r objectReader) dictEntries(table uint64) (firstKey, entrySize, count uint64) {
	if r.layout.minor <= 10 {
		const (
			dkSize     = 8
			dkNentries = 32
			dkIndices  = 40
		)
		slots := r.memory.u64(table + dkSize)
		indexSize := uint64(1)
		if slots > 0xff {
			indexSize = 2
		}
		entries := table + dkIndices + slots*indexSize
		return entries + wordSize, 3 * wordSize, r.memory.u64(table + dkNentries)
	}
	const (
		dkLog2IndexBytes = 9
		dkKind           = 10
		dkNentries       = 24
		dkIndices        = 32
	)
	entries := table + dkIndices + 1<<r.memory.u8(table+dkLog2IndexBytes)
	count = r.memory.u64(table + dkNentries)
	if onlyStrings := r.memory.u8(table+dkKind) != 0; onlyStrings {
		return entries, 2 * wordSize, count
	}
	return entries + wordSize, 3 * wordSize, count
}

// splitValue looks a key up in a table that many objects share, and returns one object's value for it.
func (r objectReader) splitValue(table, values uint64, key string) uint64 {
	position, _ := r.findKey(table, key)
	if position < 0 {
		return 0
	}
	if r.layout.minor >= 13 { // The values have a header of their own.
		values += wordSize
	}
	return r.memory.u64(values + wordSize*uint64(position))
}

// dictItem returns the value that a dict has for a key.
func (r objectReader) dictItem(dict uint64, key string) uint64 {
	const (
		maKeys   = 16
		maValues = 24
	)
	if !r.isInstance(dict, "dict") {
		return 0
	}
	if values := r.field(dict, maValues); values != 0 {
		return r.splitValue(r.field(dict, maKeys), values, key)
	}
	_, value := r.findKey(r.field(dict, maKeys), key)
	return value
}

// attribute returns an attribute of an instance of a plain Python class. From 3.11 on, an instance has
// no dict until one is asked for, but only an array of values, whose keys are kept by its class.
func (r objectReader) attribute(object uint64, name string) uint64 {
	if object == 0 {
		return 0
	}
	// From 3.11 on, the pointers to the dict and to the values lie in the words before the object.
	var dict, values, htCachedKeys uint64
	switch {
	case r.layout.minor <= 10:
		dict = r.field(object, 0)
	case r.layout.minor == 11:
		dict = r.memory.u64(object - 3*wordSize)
		values = r.memory.u64(object - 4*wordSize)
		htCachedKeys = 856
	case r.layout.minor == 12: // One word points to the dict or, if the word is odd, to the values.
		dict = r.memory.u64(object - 3*wordSize)
		values = dict + 1
		htCachedKeys = 864
		if dict&1 != 0 {
			dict = 0
		}
	default: // The values follow the header of the object.
		dict = r.memory.u64(object - 3*wordSize)
		if r.layout.freeThreaded {
			dict = r.memory.u64(object - wordSize)
		}
		values = object + r.layout.object.size
		htCachedKeys = 864
	}
	if dict != 0 || values <= 1 { // In 3.12, values is 1 if the word is 0.
		return r.dictItem(dict, name)
	}
	return r.splitValue(r.field(r.classOf(object), htCachedKeys), values, name)
}
