package launcher

import (
	"slices"
	"strconv"
	"strings"
)

// numberBits bounds the numbers that are accepted as ranks, sizes and counts of nodes.
const numberBits = 20

// environment is a list of NAME=value entries. A later entry overrides an earlier one.
type environment []string

func (e environment) lookup(name string) (value string, set bool) {
	for _, entry := range slices.Backward(e) {
		rest, hasPrefix := strings.CutPrefix(entry, name)
		if hasPrefix && strings.HasPrefix(rest, "=") {
			return rest[1:], true
		}
	}
	return "", false
}

func (e environment) get(name string) string {
	value, _ := e.lookup(name)
	return value
}

// has reports whether a variable is set and not empty.
func (e environment) has(name string) bool { return e.get(name) != "" }

// number reads a variable that holds a small whole number.
func (e environment) number(name string) (value int, valid bool) {
	parsed, err := strconv.ParseUint(e.get(name), 10, numberBits)
	return int(parsed), err == nil
}

// numberOrZero is number for a variable whose absence means the same as 0.
func (e environment) numberOrZero(name string) int {
	value, valid := e.number(name)
	if !valid {
		return 0
	}
	return value
}
