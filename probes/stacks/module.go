package stacks

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/ianlancetaylor/demangle"
)

const (
	symbolSize    = 24
	maxSymbolName = 2048
)

// module is an executable or a shared library. All processes that map the same file share one, and
// its addresses are those in the file, before relocation.
type module struct {
	file io.ReaderAt
	elf  *elf.File

	mu    sync.Mutex
	names map[uint64]string
	rules map[uint64]*unwindRule
}

func newModule(file io.ReaderAt) (m *module, err error) {
	defer func() { // debug/elf is not hardened against corrupt files
		if problem := recover(); problem != nil {
			m, err = nil, fmt.Errorf("cannot parse ELF: %v", problem)
		}
	}()
	parsed, err := elf.NewFile(file)
	if err != nil {
		return nil, err
	}
	if parsed.Class != elf.ELFCLASS64 || parsed.Data != elf.ELFDATA2LSB {
		return nil, fmt.Errorf("cannot read a module of %v, %v", parsed.Class, parsed.Data)
	}
	return &module{file: file, elf: parsed, names: map[uint64]string{}, rules: map[uint64]*unwindRule{}}, nil
}

// bias returns what the loader added to the module's addresses, given one of its code mappings.
func (m *module) bias(code mapping) (uint64, bool) {
	for _, segment := range m.elf.Progs {
		if segment.Type == elf.PT_LOAD && segment.Flags&elf.PF_X != 0 &&
			segment.Off < code.offset+(code.end-code.start) && code.offset < segment.Off+segment.Filesz {
			return code.start - code.offset + segment.Off - segment.Vaddr, true
		}
	}
	return 0, false
}

// bytesAt returns up to n bytes of the file at an address.
func (m *module) bytesAt(address, n uint64) []byte {
	for _, segment := range m.elf.Progs {
		if within := address - segment.Vaddr; segment.Type == elf.PT_LOAD && within < segment.Filesz {
			return m.read(segment.Off+within, min(n, segment.Filesz-within))
		}
	}
	return nil
}

func (m *module) read(offset, n uint64) []byte {
	if offset > math.MaxInt64/2 {
		return nil
	}
	data := make([]byte, n)
	got, _ := m.file.ReadAt(data, int64(offset))
	return data[:got]
}

type symbol struct {
	name        uint32
	info        byte
	start, size uint64
}

// scan calls visit for each defined symbol of a table. It streams the table, since debug/elf takes
// over a second and hundreds of megabytes to load that of libtorch.
func (m *module) scan(table *elf.Section, visit func(symbol)) {
	chunk := make([]byte, 2048*symbolSize)
	entries := io.NewSectionReader(m.file, int64(table.Offset), int64(table.FileSize))
	for {
		n, err := io.ReadFull(entries, chunk)
		for entry := chunk[:n]; len(entry) >= symbolSize; entry = entry[symbolSize:] {
			if section := binary.LittleEndian.Uint16(entry[6:]); section != uint16(elf.SHN_UNDEF) {
				visit(symbol{
					name: binary.LittleEndian.Uint32(entry), info: entry[4],
					start: binary.LittleEndian.Uint64(entry[8:]), size: binary.LittleEndian.Uint64(entry[16:]),
				})
			}
		}
		if err != nil {
			return
		}
	}
}

// table returns a symbol table and its strings, or nil.
func (m *module) table(kind elf.SectionType) (symbols, names *elf.Section) {
	symbols = m.elf.SectionByType(kind)
	if symbols == nil || int(symbols.Link) >= len(m.elf.Sections) {
		return nil, nil
	}
	return symbols, m.elf.Sections[symbols.Link]
}

// exported returns the addresses of those of the given symbols that the module exports.
func (m *module) exported(wanted ...string) map[string]uint64 {
	found := map[string]uint64{}
	symbols, names := m.table(elf.SHT_DYNSYM)
	if symbols == nil {
		return found
	}
	text := m.read(names.Offset, min(names.FileSize, 16<<20))
	m.scan(symbols, func(s symbol) {
		if int(s.name) < len(text) {
			name, _, _ := bytes.Cut(text[s.name:], []byte{0})
			if slices.Contains(wanted, string(name)) {
				found[string(name)] = s.start
			}
		}
	})
	return found
}

// functions returns the name of the function at each address, or "". One pass over the symbol table
// serves them all.
func (m *module) functions(addresses []uint64) map[uint64]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	open := slices.DeleteFunc(slices.Clone(addresses), func(a uint64) bool { _, done := m.names[a]; return done })
	slices.Sort(open)
	for _, address := range open {
		m.names[address] = ""
	}
	symbols, names := m.table(elf.SHT_SYMTAB)
	if symbols == nil {
		symbols, names = m.table(elf.SHT_DYNSYM)
	}
	if symbols != nil && len(open) > 0 {
		m.scan(symbols, func(s symbol) {
			if elf.ST_TYPE(s.info) != elf.STT_FUNC {
				return
			}
			for i, _ := slices.BinarySearch(open, s.start); i < len(open) && open[i]-s.start < s.size; i++ {
				raw, _, _ := bytes.Cut(m.read(names.Offset+uint64(s.name), maxSymbolName), []byte{0})
				if name := readable(string(raw)); plainer(name, m.names[open[i]]) {
					m.names[open[i]] = name
				}
			}
		})
	}
	return maps.Clone(m.names)
}

// plainer chooses among the aliases of a function: "read" over "__read", MPI_Recv over PMPI_Recv.
func plainer(name, other string) bool {
	if private := strings.HasPrefix(name, "_"); other != "" && private != strings.HasPrefix(other, "_") {
		return !private
	}
	return other == "" || len(name) < len(other)
}

// readable demangles a symbol, and drops its parameters and such suffixes as ".cold" and "@GLIBC_2.3.2".
func readable(name string) string {
	if end := strings.IndexAny(name, ".@"); end > 0 {
		name = name[:end]
	}
	return demangle.Filter(name, demangle.NoParams, demangle.NoTemplateParams, demangle.MaxLength(9))
}
