package stacks

import (
	"bytes"
	"encoding/binary"
	"io"
	"math"
)

const (
	pageSize = 4096
	wordSize = 8
	// maxCachedPages bounds the memory that a corrupt process can make us hold.
	maxCachedPages = 4096
)

func pageStart(address uint64) uint64 { return address &^ (pageSize - 1) }

// remoteMemory reads another process's memory a page at a time, and caches the pages. A read that fails gives zeros
// and sets failed, so that a caller which follows many pointers needs to check only once, at the end.
type remoteMemory struct {
	source io.ReaderAt
	// pages has each page by its start. A page that cannot be read is nil.
	pages  map[uint64][]byte
	failed bool
}

func newRemoteMemory(source io.ReaderAt) *remoteMemory {
	return &remoteMemory{source: source, pages: map[uint64][]byte{}}
}

// read fills the buffer with the bytes at an address, and reports whether it could.
func (m *remoteMemory) read(address uint64, buffer []byte) bool {
	for len(buffer) > 0 {
		start := pageStart(address)
		page := m.page(start)
		if page == nil {
			m.failed = true
			clear(buffer)
			return false
		}
		copied := copy(buffer, page[address-start:])
		buffer = buffer[copied:]
		address += uint64(copied)
	}
	return true
}

func (m *remoteMemory) page(start uint64) []byte {
	if page, cached := m.pages[start]; cached {
		return page
	}
	if len(m.pages) >= maxCachedPages {
		clear(m.pages)
	}
	page := m.fetchPage(start)
	m.pages[start] = page
	return page
}

func (m *remoteMemory) fetchPage(start uint64) []byte {
	if start > math.MaxInt64-pageSize {
		return nil
	}
	page := make([]byte, pageSize)
	if _, err := m.source.ReadAt(page, int64(start)); err != nil {
		return nil
	}
	return page
}

func (m *remoteMemory) u64(address uint64) uint64 {
	var data [8]byte
	m.read(address, data[:])
	return binary.LittleEndian.Uint64(data[:])
}

func (m *remoteMemory) u32(address uint64) uint32 {
	var data [4]byte
	m.read(address, data[:])
	return binary.LittleEndian.Uint32(data[:])
}

func (m *remoteMemory) u8(address uint64) byte {
	var data [1]byte
	m.read(address, data[:])
	return data[0]
}

// cString reads a string that ends in a zero byte. It gives up once it has read at least limit bytes.
func (m *remoteMemory) cString(address uint64, limit int) string {
	var text []byte
	for len(text) < limit {
		// A chunk ends with its page, because the next page may be unreadable.
		chunk := make([]byte, min(256, pageSize-address%pageSize))
		if !m.read(address, chunk) {
			break
		}
		if end := bytes.IndexByte(chunk, 0); end >= 0 {
			return string(append(text, chunk[:end]...))
		}
		text = append(text, chunk...)
		address += uint64(len(chunk))
	}
	return string(text)
}
