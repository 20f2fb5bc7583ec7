package launcher

import (
	"bytes"
	"strconv"

	"stepwatch/internal/lazy"
)

var (
	terminalEscape = lazy.Compile(`\x1b\[[0-9;?]*[A-Za-z]`)
	// rankPrefix is what torchrun, PyTorch, Open MPI, MPICH and srun put before a rank's lines.
	rankPrefix = lazy.Compile(`^ *(?:\[(?:rank|default)(\d+)\]:|\[\d+,(\d+)\]<std(?:out|err)>:|\[(\d+)\] |(\d+): ) ?`)
)

// StripPrefixes removes colours and the launchers' prefixes from a line of output. It also returns the rank that the
// innermost prefix names, or NoRank.
func StripPrefixes(line []byte) (text []byte, rank int) {
	if bytes.IndexByte(line, 0x1b) >= 0 {
		line = terminalEscape().ReplaceAll(line, nil)
	}
	rank = NoRank
	for len(line) > 0 && mayStartPrefix(line[0]) {
		match := rankPrefix().FindSubmatch(line)
		if match == nil {
			break
		}
		rank, _ = strconv.Atoi(string(bytes.Join(match[1:], nil))) // Only one of the groups has matched.
		line = line[len(match[0]):]
	}
	return line, rank
}

// mayStartPrefix spares most lines the regular expression.
func mayStartPrefix(first byte) bool {
	return first == '[' || first == ' ' || first >= '0' && first <= '9'
}
