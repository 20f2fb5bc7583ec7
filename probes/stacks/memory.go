package stacks

import (
	"bytes"
	"encoding/binary"
	"io"
	"math"
	"sort"
	"strconv"
	"strings"
)

// maxCachedPages bounds what a corrupt target can make us hold.
const maxCachedPages = 4096

// memory reads another process's memory, a page at a time. After the first failure all reads give
// zeros and bad is set, so that a walk checks once, at its end.
type memory struct {
	source io.ReaderAt
	pages  map[uint64][]byte
	bad    bool
}

func newMemory(source io.ReaderAt) *memory {
	return &memory{source: source, pages: map[uint64][]byte{}}
}

func (m *memory) read(address uint64, into []byte) bool {
	for len(into) > 0 {
		base := address &^ (pageSize - 1)
		page, cached := m.pages[base]
		if !cached {
			page = make([]byte, pageSize)
			if base > math.MaxInt64-pageSize {
				page = nil
			} else if _, err := m.source.ReadAt(page, int64(base)); err != nil {
				page = nil
			}
			if len(m.pages) >= maxCachedPages {
				clear(m.pages)
			}
			m.pages[base] = page
		}
		if page == nil {
			m.bad = true
			clear(into)
			return false
		}
		n := copy(into, page[address-base:])
		into, address = into[n:], address+uint64(n)
	}
	return true
}

func (m *memory) u64(address uint64) uint64 {
	var b [8]byte
	m.read(address, b[:])
	return binary.LittleEndian.Uint64(b[:])
}

func (m *memory) u32(address uint64) uint32 {
	var b [4]byte
	m.read(address, b[:])
	return binary.LittleEndian.Uint32(b[:])
}

func (m *memory) u8(address uint64) byte {
	var b [1]byte
	m.read(address, b[:])
	return b[0]
}

// cString reads a string that ends in a zero byte, or as much of it as limit allows.
func (m *memory) cString(address uint64, limit int) string {
	var text []byte
	for len(text) < limit {
		chunk := make([]byte, min(256, pageSize-address%pageSize))
		if !m.read(address, chunk) {
			break
		}
		if end := bytes.IndexByte(chunk, 0); end >= 0 {
			return string(append(text, chunk[:end]...))
		}
		text, address = append(text, chunk...), address+uint64(len(chunk))
	}
	return string(text)
}

// mapping is one line of /proc/PID/maps.
type mapping struct {
	start, end, offset uint64
	executable         bool
	file               string // the device and inode
	path               string
}

// mappings is sorted by address.
type mappings []mapping

func parseMappings(text string) (all mappings) {
	for line := range strings.Lines(text) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 6)
		if len(fields) < 5 {
			continue
		}
		start, end, _ := strings.Cut(fields[0], "-")
		m := mapping{executable: strings.Contains(fields[1], "x"), file: fields[3] + " " + fields[4]}
		m.start, _ = strconv.ParseUint(start, 16, 64)
		m.end, _ = strconv.ParseUint(end, 16, 64)
		m.offset, _ = strconv.ParseUint(fields[2], 16, 64)
		if len(fields) == 6 {
			m.path = strings.TrimLeft(fields[5], " ")
		}
		all = append(all, m)
	}
	return all
}

func (all mappings) find(address uint64) (mapping, bool) {
	i := sort.Search(len(all), func(i int) bool { return all[i].end > address })
	if i == len(all) || all[i].start > address {
		return mapping{}, false
	}
	return all[i], true
}
