package evidence

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// hostRenamer gives the job's nodes the names node01, node02 and so on.
type hostRenamer struct {
	// numbers is indexed by a host's name in lower case, without its domain.
	numbers aliases
	// digits is the width of the numbers. With equal widths, the new names sort as the old ones did.
	digits int
	// pattern matches a known name, and then a domain if one follows. It is nil while no name is known.
	pattern *regexp.Regexp
}

// learn numbers hosts in the order of the list, since the rules sort nodes by name.
func (h *hostRenamer) learn(sortedNames []string) {
	for _, name := range sortedNames {
		if _, err := netip.ParseAddr(name); err != nil {
			name, _, _ = strings.Cut(name, ".")
		}
		if name != "" {
			h.numbers.numberOf(strings.ToLower(name))
		}
	}
	h.digits = cmp.Or(h.digits, max(2, len(strconv.Itoa(len(h.numbers)))))
	if len(h.numbers) == 0 {
		return
	}
	names := longestFirst(slices.Collect(maps.Keys(h.numbers)))
	for i := range names {
		names[i] = regexp.QuoteMeta(names[i])
	}
	// A domain has two labels or more, which tells it from a file's extension.
	h.pattern = regexp.MustCompile(`(?i)(` + strings.Join(names, "|") + `)(?:(?:\.[a-z][a-z0-9-]*){2,})?`)
}

// renameIn renames every host in a text, unless its name is a part of a longer word or number.
func (h *hostRenamer) renameIn(text string) string {
	if h.pattern == nil {
		return text
	}
	var renamed strings.Builder
	copiedUpTo := 0
	for _, match := range h.pattern.FindAllStringSubmatchIndex(text, -1) {
		start := match[0]
		end := match[1]
		nameEnd := match[3]
		if isAlphanumericAt(text, start-1) || isAlphanumericAt(text, nameEnd) {
			continue
		}
		number := h.numbers[strings.ToLower(text[start:nameEnd])]
		fmt.Fprintf(&renamed, "%snode%0*d", text[copiedUpTo:start], h.digits, number)
		copiedUpTo = end
	}
	return renamed.String() + text[copiedUpTo:]
}

func isAlphanumericAt(text string, index int) bool {
	if index < 0 || index >= len(text) {
		return false
	}
	c := text[index]
	return '0' <= c && c <= '9' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z'
}

// longestFirst sorts names so that none is tried after a shorter name with which it begins.
func longestFirst(names []string) []string {
	slices.SortFunc(names, func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) })
	return names
}
