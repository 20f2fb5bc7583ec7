package coredump

// This file reads the tables of an ELF file one entry at a time. elf.NewFile would hold all sections in memory, and a
// dump has three sections for each thread on the GPU, or nearly a million.

import (
	"bufio"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

const (
	sectionHeaderSize = 64
	// maxEntrySize bounds one entry of a table. Each release of the driver may add fields to an entry.
	maxEntrySize = 4096
	// maxSymbolLength bounds a mangled name. A longer name is cut.
	maxSymbolLength = 16 << 10
)

var errCut = errors.New("it is truncated")

// elfFile is a dump, or the image of a module within a dump.
type elfFile struct {
	data   *io.SectionReader
	header elf.Header64
	// sectionTable describes the table of sections as if that were a section.
	sectionTable elf.Section64
}

func openELF(data *io.SectionReader) (*elfFile, error) {
	f := &elfFile{data: data}
	err := binary.Read(data, binary.LittleEndian, &f.header)
	if err != nil {
		return nil, fmt.Errorf("its header is unreadable: %w", err)
	}
	ident := f.header.Ident[:]
	isELF64 := bytes.HasPrefix(ident, []byte(elf.ELFMAG)) && elf.Class(ident[elf.EI_CLASS]) == elf.ELFCLASS64
	if !isELF64 || elf.Machine(f.header.Machine) != elf.EM_CUDA || f.header.Shentsize != sectionHeaderSize {
		return nil, errors.New("it is not a CUDA ELF file")
	}
	count := uint64(f.header.Shnum)
	if count == 0 { // A count that does not fit into the header is stored as the size of the first section.
		first, err := f.section(0)
		if err != nil {
			return nil, err
		}
		count = first.Size
	}
	if count > uint64(data.Size())/sectionHeaderSize {
		return nil, errCut
	}
	f.sectionTable = elf.Section64{Off: f.header.Shoff, Size: count * sectionHeaderSize, Entsize: sectionHeaderSize}
	return f, nil
}

// section returns the header of the section with this index.
func (f *elfFile) section(index uint32) (elf.Section64, error) {
	var section elf.Section64
	offset := f.header.Shoff + uint64(index)*sectionHeaderSize
	data, err := f.contents(elf.Section64{Off: offset, Size: sectionHeaderSize})
	if err != nil {
		return section, err
	}
	err = binary.Read(data, binary.LittleEndian, &section)
	return section, err
}

// sectionsOfType returns the headers of the sections of one type. More than limit such sections are an error.
func (f *elfFile) sectionsOfType(wanted elf.SectionType, limit int) ([]elf.Section64, error) {
	const typeOffset = 4
	var sections []elf.Section64
	err := f.forEachEntry(f.sectionTable, sectionHeaderSize, func(entry []byte) error {
		if elf.SectionType(binary.LittleEndian.Uint32(entry[typeOffset:])) != wanted {
			return nil
		}
		if len(sections) == limit {
			return fmt.Errorf("it has more than %d sections of type %#x", limit, uint32(wanted))
		}
		var section elf.Section64
		_, err := binary.Decode(entry, binary.LittleEndian, &section)
		sections = append(sections, section)
		return err
	})
	return sections, err
}

func (f *elfFile) contents(section elf.Section64) (*io.SectionReader, error) {
	size := uint64(f.data.Size())
	if section.Off > size || section.Size > size-section.Off {
		return nil, errCut
	}
	return io.NewSectionReader(f.data, int64(section.Off), int64(section.Size)), nil
}

// forEachEntry calls visit with each entry of a table. An entry has at least minSize bytes, and is valid only during
// the call.
func (f *elfFile) forEachEntry(table elf.Section64, minSize uint64, visit func(entry []byte) error) error {
	if table.Size == 0 {
		return nil
	}
	if table.Entsize < minSize || table.Entsize > maxEntrySize || table.Size%table.Entsize != 0 {
		return fmt.Errorf("a table of %d bytes has entries of %d bytes", table.Size, table.Entsize)
	}
	data, err := f.contents(table)
	if err != nil {
		return err
	}
	reader := bufio.NewReaderSize(data, int(min(table.Size, 64<<10)))
	entry := make([]byte, table.Entsize)
	for range table.Size / table.Entsize {
		_, err = io.ReadFull(reader, entry)
		if err != nil {
			return err
		}
		err = visit(entry)
		if err != nil {
			return err
		}
	}
	return nil
}

// symbolName returns the name that begins at an offset in the strings of a symbol table.
func (f *elfFile) symbolName(symbolTable elf.Section64, offset uint32) (string, error) {
	section, err := f.section(symbolTable.Link)
	if err != nil {
		return "", err
	}
	names, err := f.contents(section)
	if err != nil {
		return "", err
	}
	buffer := make([]byte, maxSymbolLength)
	length, err := names.ReadAt(buffer, int64(offset))
	if length == 0 {
		return "", fmt.Errorf("a symbol's name is unreadable: %w", err)
	}
	name, _, _ := bytes.Cut(buffer[:length], []byte{0})
	return string(name), nil
}
