package stacks

import (
	"debug/elf"
	"io"
	"math"
	"sync"

	"stepwatch/internal/procfs"
)

// module is an executable or a shared library. All processes that map the same file share one module, so a module's
// addresses are those in the file, before relocation.
type module struct {
	file io.ReaderAt
	elf  *elf.File

	// mu guards the two caches, which are keyed by the address of an instruction.
	mu    sync.Mutex
	names map[uint64]string
	rules map[uint64]*unwindRule
}

// parseModule returns nil for anything but a 64-bit little-endian ELF file.
func parseModule(file io.ReaderAt) *module {
	defer func() { _ = recover() }() // debug/elf can panic on a corrupt file.
	parsed, err := elf.NewFile(file)
	if err != nil || parsed.Class != elf.ELFCLASS64 || parsed.Data != elf.ELFDATA2LSB {
		return nil
	}
	return &module{file: file, elf: parsed, names: map[uint64]string{}, rules: map[uint64]*unwindRule{}}
}

// loadBias returns what the loader has added to the module's addresses, given a mapping of the module's code.
func (m *module) loadBias(mapping procfs.Mapping) (uint64, bool) {
	mappedEnd := mapping.Offset + (mapping.End - mapping.Start)
	for _, segment := range m.elf.Progs {
		isCode := segment.Type == elf.PT_LOAD && segment.Flags&elf.PF_X != 0
		overlaps := segment.Off < mappedEnd && mapping.Offset < segment.Off+segment.Filesz
		if isCode && overlaps {
			return mapping.Start - mapping.Offset + segment.Off - segment.Vaddr, true
		}
	}
	return 0, false
}

// bytesAtAddress returns up to size bytes of the module.
func (m *module) bytesAtAddress(address, size uint64) []byte {
	for _, segment := range m.elf.Progs {
		offset := address - segment.Vaddr
		if segment.Type == elf.PT_LOAD && offset < segment.Filesz {
			return m.bytesAtOffset(segment.Off+offset, min(size, segment.Filesz-offset))
		}
	}
	return nil
}

// bytesAtOffset returns up to size bytes of the file.
func (m *module) bytesAtOffset(offset, size uint64) []byte {
	if offset > math.MaxInt64/2 {
		return nil
	}
	data := make([]byte, size)
	count, _ := m.file.ReadAt(data, int64(offset))
	return data[:count]
}
