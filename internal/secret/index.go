package secret

import "strings"

const (
	// minLength is the length of the shortest value, or beginning of a value, that is searched for.
	minLength = 4
	// A value that is shorter than wordLength counts only where it is a word of its own.
	wordLength = 8
	// Any pieceLength bytes in a row from a value count as a secret. That finds a value which has been cut,
	// wrapped or partly escaped. Shorter pieces would match ordinary text by chance.
	pieceLength = 12
	// maxIndexed bounds the bytes of all values together, and with them the index's memory.
	maxIndexed = 1 << 20
	// filterBits is the width of the hash that selects a bit of the index's filter.
	filterBits = 16
)

// afterCut holds the characters that can follow a shortened text: our messages put one of them after text that
// is quoted from the job, and a question mark replaces half a character.
const afterCut = ";,)?\n"

// index finds known values in a text, in one pass.
type index struct {
	values map[string]bool
	// size is the total length of the values, in bytes.
	size int
	// byPrefix has the values by their first minLength bytes.
	byPrefix map[string][]string
	// pieces holds every run of pieceLength bytes from the values.
	pieces map[string]bool
	// filter has a bit for the first minLength bytes of each value and piece. It rules out most positions of a
	// text without a look at the maps.
	filter [1 << filterBits / 8]byte
}

// add makes the index find a value, and pieces of the value.
func (x *index) add(value string) {
	if !x.addWhole(value) {
		return
	}
	for start := 0; start+pieceLength <= len(value); start++ {
		piece := value[start : start+pieceLength]
		if strings.Trim(piece, " -=*#_.") != "" { // Indentation and rules of dashes are in any output.
			x.pieces[piece] = true
			x.addToFilter(piece)
		}
	}
}

// addWhole makes the index find a value, but not its inner pieces. It reports whether the value was added.
func (x *index) addWhole(value string) bool {
	if len(value) < minLength || x.values[value] || x.size+len(value) > maxIndexed || value == Marker {
		return false
	}
	if x.values == nil {
		x.values = map[string]bool{}
		x.byPrefix = map[string][]string{}
		x.pieces = map[string]bool{}
	}
	x.values[value] = true
	x.size += len(value)
	prefix := value[:minLength]
	x.byPrefix[prefix] = append(x.byPrefix[prefix], value)
	x.addToFilter(value)
	return true
}

// filterBit hashes the first minLength bytes of a text to a bit of the filter.
func filterBit(text string) (position uint32, mask byte) {
	const goldenRatio = 0x9e3779b1
	firstBytes := uint32(text[0]) | uint32(text[1])<<8 | uint32(text[2])<<16 | uint32(text[3])<<24
	hash := firstBytes * goldenRatio >> (32 - filterBits)
	return hash / 8, 1 << (hash % 8)
}

func (x *index) addToFilter(text string) {
	position, mask := filterBit(text)
	x.filter[position] |= mask
}

// find returns the spans of a text that belong to known values, in order.
func (x *index) find(text string) []span {
	if len(x.values) == 0 {
		return nil
	}
	var spans []span
	for start := 0; start+minLength <= len(text); start++ {
		position, mask := filterBit(text[start:])
		if x.filter[position]&mask == 0 {
			continue
		}
		end := x.endOfMatch(text, start)
		last := len(spans) - 1
		switch {
		case end == start:
		case last >= 0 && start <= spans[last].end:
			spans[last].end = max(spans[last].end, end)
		default:
			spans = append(spans, span{start, end})
		}
	}
	return spans
}

// endOfMatch returns the end of the longest secret that begins at start, or start if there is none.
func (x *index) endOfMatch(text string, start int) int {
	rest := text[start:]
	length := 0
	if len(rest) >= pieceLength && x.pieces[rest[:pieceLength]] {
		length = pieceLength
	}
	for _, value := range x.byPrefix[rest[:minLength]] {
		switch {
		case !strings.HasPrefix(rest, value):
			length = max(length, truncatedLength(rest, value))
		case len(value) >= wordLength || isWholeWord(text, span{start, start + len(value)}):
			length = max(length, len(value))
		}
	}
	return start + length
}

// truncatedLength returns the length of the prefix of value with which text begins, if text was cut off right
// after that prefix. It returns 0 if text was not cut there, or if the prefix could be an ordinary word or
// number.
func truncatedLength(text, value string) int {
	length := 0
	for length < min(len(text), len(value), pieceLength) && text[length] == value[length] {
		length++
	}
	cut := length == len(text) || strings.IndexByte(afterCut, text[length]) >= 0
	if !cut || isPlainWord(text[:length]) || isNumeric(text[:length]) {
		return 0
	}
	return length
}

// isWholeWord reports whether a span has neither a letter nor a digit next to it.
func isWholeWord(text string, word span) bool {
	joinedBefore := word.start > 0 && isAlphanumeric(text[word.start-1])
	joinedAfter := word.end < len(text) && isAlphanumeric(text[word.end])
	return !joinedBefore && !joinedAfter
}
