package launcher

import (
	"bytes"
	"regexp"
	"strconv"
)

// NoRank stands where a rank is not known, or there is none.
const NoRank = -1

var (
	escapes = regexp.MustCompile(`\x1b\[[0-9;?]*[A-Za-z]`)
	// rankPrefix is what torchrun, PyTorch, Open MPI, MPICH and srun put before a rank's lines.
	rankPrefix = regexp.MustCompile(`^ *(?:\[(?:rank|default)(\d+)\]:|\[\d+,(\d+)\]<std(?:out|err)>:|\[(\d+)\] |(\d+): ) ?`)
)

// StripPrefixes removes colours and the launchers' prefixes from a line. It returns the rank that they
// name, or NoRank.
func StripPrefixes(line []byte) (text []byte, rank int) {
	if bytes.IndexByte(line, 0x1b) >= 0 {
		line = escapes.ReplaceAll(line, nil)
	}
	rank = NoRank
	for len(line) > 0 && (line[0] == '[' || line[0] == ' ' || line[0] >= '0' && line[0] <= '9') {
		match := rankPrefix.FindSubmatch(line)
		if match == nil {
			break
		}
		rank, _ = strconv.Atoi(string(bytes.Join(match[1:], nil)))
		line = line[len(match[0]):]
	}
	return line, rank
}
