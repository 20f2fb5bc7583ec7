package stacks

import (
	"fmt"
	"strings"
)

const (
	// maxItems bounds the entries that are searched in a tuple or a dict, and maxBases the base classes
	// that are followed. The memory may be corrupt, or may change while it is read.
	maxItems = 1024
	maxBases = 32
	// maxMessage is the number of characters that are kept of an exception.
	maxMessage = 900
)

// objectReader reads simple Python objects from outside. An object is known by its address, and the
// address 0 stands for one that is missing. Every method accepts 0, and an object of the wrong type.
//
// The offsets here count from the end of an object's header, which is the offset "size" in the layout. They
// are the same with and without the GIL.
type objectReader struct{ *pythonReader }

// field reads the word at an offset behind the header of an object.
func (r objectReader) field(object, offset uint64) uint64 {
	if object == 0 {
		return 0
	}
	return r.m.u64(object + r.size + offset)
}

func (r objectReader) classOf(object uint64) uint64 {
	if object == 0 {
		return 0
	}
	return r.m.u64(object + r.size - 8)
}

// className returns the name of a class without that of its module.
func (r objectReader) className(class uint64) string {
	const tpName = 8
	if class == 0 {
		return ""
	}
	name := r.m.cString(r.field(class, tpName), 200)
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

// text returns the value of a str, or "".
func (r objectReader) text(object uint64) string {
	if !r.isInstance(object, "str") {
		return ""
	}
	return r.readString(object)
}

// number returns the value of an int from 0 up to 2^30, which CPython stores in a single digit.
func (r objectReader) number(object uint64) (value int, ok bool) {
	if !r.isInstance(object, "int") {
		return 0, false
	}
	zero, oneDigit, shape := uint64(0), uint64(1), r.field(object, 0)
	if r.minor >= 12 { // The count of digits stands above two bits for the sign and one flag.
		zero, oneDigit, shape = 1, 1<<3, shape&^4
	}
	switch shape {
	case zero:
		return 0, true
	case oneDigit:
		return int(r.m.u32(object + r.size + 8)), true
	}
	return 0, false
}

// tuple returns the items of a tuple.
func (r objectReader) tuple(object uint64) (items []uint64) {
	if !r.isInstance(object, "tuple") {
		return nil
	}
	for i := range min(r.field(object, 0), maxItems) {
		items = append(items, r.m.u64(object+r.tupleItems+8*i))
	}
	return items
}

// local returns the value of a frame's local variable.
func (r objectReader) local(frame uint64, name string) uint64 {
	const tags = 3 // From 3.14 on, the low bits of a frame's references are tags.
	code := r.m.u64(frame+r.code) &^ tags
	for i, candidate := range r.tuple(r.m.u64(code + r.localNames)) {
		if r.text(candidate) != name {
			continue
		}
		value := r.m.u64(frame+r.locals+8*uint64(i)) &^ tags
		if r.isInstance(value, "cell") { // An inner function uses the variable too.
			return r.field(value, 0)
		}
		return value
	}
	return 0
}

// findKey searches the table of a dict's keys. It returns the position of the key, or -1, and the value
// that the table itself has for the key.
func (r objectReader) findKey(table uint64, key string) (position int, value uint64) {
	if table == 0 {
		return -1, 0
	}
	// An entry is a hash, a key and a value. From 3.11 on, a table whose keys are all strings has no hashes.
	var count, firstKey uint64
	entrySize := uint64(24)
	if r.minor <= 10 {
		slots := r.m.u64(table + 8)
		indexSize := uint64(1)
		if slots > 0xff {
			indexSize = 2
		}
		count = r.m.u64(table + 32)
		firstKey = table + 40 + slots*indexSize + 8
	} else {
		count = r.m.u64(table + 24)
		firstKey = table + 32 + 1<<r.m.u8(table+9)
		if onlyStrings := r.m.u8(table+10) != 0; onlyStrings {
			entrySize = 16
		} else {
			firstKey += 8
		}
	}
	for i := range min(count, maxItems) {
		at := firstKey + i*entrySize
		if r.text(r.m.u64(at)) == key {
			return int(i), r.m.u64(at + 8)
		}
	}
	return -1, 0
}

// splitValue looks a key up in a table that many objects share, and returns one object's value for it.
func (r objectReader) splitValue(table, values uint64, key string) uint64 {
	position, _ := r.findKey(table, key)
	if position < 0 {
		return 0
	}
	if r.minor >= 13 { // The values have a header of their own.
		values += 8
	}
	return r.m.u64(values + 8*uint64(position))
}

// item returns the value that a dict has for a key.
func (r objectReader) item(dict uint64, key string) uint64 {
	const maKeys, maValues = 16, 24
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
	var dict, values, htCachedKeys uint64
	switch {
	case r.minor <= 10:
		dict = r.field(object, 0)
	case r.minor == 11:
		dict = r.m.u64(object - 24)
		values = r.m.u64(object - 32)
		htCachedKeys = 856
	case r.minor == 12: // One word points to the dict or, if the word is odd, to the values.
		dict = r.m.u64(object - 24)
		values = dict + 1
		htCachedKeys = 864
		if dict&1 != 0 {
			dict = 0
		}
	default:
		dict = r.m.u64(object - 24)
		if r.freeThreaded {
			dict = r.m.u64(object - 8)
		}
		values = object + r.size
		htCachedKeys = 864
	}
	if dict != 0 || values <= 1 {
		return r.item(dict, name)
	}
	return r.splitValue(r.field(r.classOf(object), htCachedKeys), values, name)
}

// exception describes an exception on one line, as "Type: message". It runs none of the program's code,
// so the message is built from the exception's arguments even if its class has its own __str__.
func (r objectReader) exception(object uint64) string {
	const args = 8
	if !r.isInstance(object, "BaseException") {
		return ""
	}
	var parts []string
	for _, argument := range r.tuple(r.field(object, args)) {
		if number, ok := r.number(argument); ok {
			parts = append(parts, fmt.Sprint(number))
		} else if text := r.text(argument); text != "" {
			parts = append(parts, text)
		}
	}
	message := strings.Join(parts, ", ")
	switch {
	case len(parts) == 1 && r.isInstance(object, "KeyError"):
		message = "'" + message + "'"
	case len(parts) == 2 && r.isInstance(object, "OSError"):
		message = fmt.Sprintf("[Errno %s] %s%s", parts[0], parts[1], r.fileOfError(object))
	}
	line := fmt.Sprintf("%.*s", maxMessage, r.className(r.classOf(object))+": "+message)
	return strings.Join(strings.Fields(line), " ")
}

// fileOfError returns the end of an OSError's message, which names its file if it has one.
func (r objectReader) fileOfError(object uint64) string {
	filename := uint64(64)
	if r.minor >= 11 { // Exceptions have gained a field for their notes.
		filename += 8
	}
	if name := r.text(r.field(object, filename)); name != "" {
		return ": '" + name + "'"
	}
	return ""
}
