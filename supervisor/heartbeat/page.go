package heartbeat

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are the offsets of a shared page's parts. The counters come first. A page may end at pageSize,
// and the parts behind that are optional.
const (
	pageQuestion = 56
	pageTopic    = 64
	pagePhase    = 128
	pageSize     = 256
	pageStatus   = 256
	pageAnswer   = 16 << 10
	pageEnd      = pageAnswer + maxAnswerSize
)

// receivePage accepts a descriptor for a file in memory. Reading any other kind could block.
func receivePage(control []byte) (page *os.File) {
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message)
		for _, fd := range fds {
			var fs unix.Statfs_t
			var file unix.Stat_t
			if page == nil && unix.Fstatfs(fd, &fs) == nil && fs.Type == unix.TMPFS_MAGIC &&
				unix.Fstat(fd, &file) == nil && file.Mode&unix.S_IFMT == unix.S_IFREG {
				page = os.NewFile(uintptr(fd), "page")
			} else {
				unix.Close(fd)
			}
		}
	}
	return page
}

// textHeaderSize covers the length and the checksum that stand before a text on a page.
const textHeaderSize = 8

// readPage takes over a peer's counters and phase, and applies the status lines that are new.
func (s *Server) readPage(p *peer) {
	var raw [pageSize + textHeaderSize]byte
	size, _ := p.page.ReadAt(raw[:], 0) // A nil page has the size 0.
	if size < pageSize {
		return
	}
	for i := range p.counters {
		p.counters[i] = int64(binary.NativeEndian.Uint64(raw[8*i:]))
	}
	text, _, _ := bytes.Cut(raw[pagePhase:pageSize], []byte{0})
	if phase, ok := parsePhase(string(text)); ok {
		p.Phase = phase
	}

	header := [textHeaderSize]byte(raw[pageStatus:])
	if header == p.statusHeader {
		return
	}
	status, whole := readText(p.page, pageStatus, pageAnswer)
	if !whole {
		return
	}
	lines := strings.Split(string(status), "\n")
	for _, line := range lines {
		verb, arguments, _ := strings.Cut(line, " ")
		if line != "" && !slices.Contains(p.status, line) && !s.apply(p, verb, arguments) {
			s.dropped++
		}
	}
	p.status = lines
	p.statusHeader = header
}

// readText reads the text that lies between two offsets, and reports whether it is whole. The client may be
// writing it at this moment.
func readText(page *os.File, start, end int64) (text []byte, whole bool) {
	var header [textHeaderSize]byte
	if _, err := page.ReadAt(header[:], start); err != nil {
		return nil, false
	}
	length := int64(binary.NativeEndian.Uint32(header[:]))
	if length > end-start-textHeaderSize {
		return nil, false
	}
	text = make([]byte, length)
	_, err := page.ReadAt(text, start+textHeaderSize)
	return text, err == nil && crc32.ChecksumIEEE(text) == binary.NativeEndian.Uint32(header[4:])
}

// askOnPage puts a question on a peer's page, and wakes the thread that waits there.
func (p *peer) askOnPage(topic string) {
	field := make([]byte, pagePhase-pageTopic)
	copy(field, topic)
	_, _ = p.page.WriteAt(field, pageTopic)
	_, _ = p.page.WriteAt(binary.NativeEndian.AppendUint32(nil, uint32(p.question)), pageQuestion)

	// Only the kernel touches this mapping, so a client that truncates its page cannot give us a SIGBUS.
	mapping, err := unix.Mmap(int(p.page.Fd()), 0, pageSize, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return
	}
	const futexWake = 1
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&mapping[pageQuestion])), futexWake, 1)
	_ = unix.Munmap(mapping)
}

// collectFromPage takes the answer to the open question from a peer's page, if it is there.
func (p *peer) collectFromPage() {
	text, whole := readText(p.page, pageAnswer, pageEnd)
	answer, isCurrent := bytes.CutPrefix(text, []byte(strconv.Itoa(p.question)+" "))
	if whole && isCurrent {
		p.answer = answer
		p.awaited = false
	}
}
