package stacks

import (
	"debug/elf"
	"sort"
	"strings"
)

// This file finds the unwind rule for an instruction in a module's .eh_frame section. The section has a frame
// description entry (FDE) for each function. An FDE refers to a common information entry (CIE), which holds what many
// functions share. Both end in a program, which cfi.go executes. The format is that of DWARF 5, section 6.4, with the
// pointer encodings of the Linux Standard Base.

const (
	maxEntrySize = 1 << 20
	maxFDECount  = 1 << 30
	// entryLengthSize is the size of the length with which a CIE or an FDE begins.
	entryLengthSize = 4
)

// ruleAt returns the unwind rule for the instruction at an address, or nil.
func (m *module) ruleAt(address uint64) *unwindRule {
	m.mu.Lock()
	defer m.mu.Unlock()
	rule, known := m.rules[address]
	if !known {
		if fdeAddress, ok := m.findFDE(address); ok {
			rule = m.ruleFromFDE(fdeAddress, address)
		}
		m.rules[address] = rule
	}
	return rule
}

// findFDE searches the sorted table in .eh_frame_hdr for the last function that starts at or before an address.
func (m *module) findFDE(address uint64) (fdeAddress uint64, ok bool) {
	const (
		maxHeaderSize = 32
		rowSize       = 8
		// usualTableEncoding is the only encoding that linkers write.
		usualTableEncoding = pointerDataRelative | pointerSData4
	)
	for _, segment := range m.elf.Progs {
		if segment.Type != elf.PT_GNU_EH_FRAME {
			continue
		}
		base := segment.Vaddr
		header := cursor{data: m.bytesAtAddress(base, maxHeaderSize), address: base}
		version := header.unsigned(1)
		sectionEncoding := header.unsigned(1)
		countEncoding := header.unsigned(1)
		tableEncoding := header.unsigned(1)
		header.pointer(sectionEncoding) // Skip the address of .eh_frame.
		rowCount := min(header.pointer(countEncoding), maxFDECount)
		if header.failed || version != 1 || tableEncoding != usualTableEncoding {
			return 0, false
		}
		readRow := func(i int) (functionStart, fde uint64) {
			row := cursor{data: m.bytesAtAddress(header.address+rowSize*uint64(i), rowSize)}
			functionStart = base + uint64(row.signed(4))
			return functionStart, base + uint64(row.signed(4))
		}
		firstLater := sort.Search(int(rowCount), func(i int) bool {
			functionStart, _ := readRow(i)
			return functionStart > address
		})
		if firstLater > 0 {
			_, fdeAddress = readRow(firstLater - 1)
			return fdeAddress, true
		}
	}
	return 0, false
}

// entryBody returns what follows the length of the CIE or FDE at an address.
func (m *module) entryBody(address uint64) *cursor {
	header := cursor{data: m.bytesAtAddress(address, entryLengthSize)}
	length := min(header.unsigned(entryLengthSize), maxEntrySize)
	body := address + entryLengthSize
	return &cursor{data: m.bytesAtAddress(body, length), address: body}
}

// ruleFromFDE returns the rule for an instruction, or nil if the FDE is corrupt or does not cover the instruction.
func (m *module) ruleFromFDE(fdeAddress, instruction uint64) *unwindRule {
	fde := m.entryBody(fdeAddress)
	distanceToCIE := fde.unsigned(4)
	cie := m.entryBody(fdeAddress + entryLengthSize - distanceToCIE)
	machine, hasAugmentationData := readCIEHeader(cie)

	functionStart := fde.pointer(machine.pointerEncoding)
	functionSize := fde.pointer(machine.pointerEncoding & pointerFormatMask)
	if hasAugmentationData {
		fde.block()
	}
	if instruction-functionStart >= functionSize || machine.rule.returnRegister >= registerCount {
		return nil
	}
	machine.rule.functionStart = functionStart
	machine.location = functionStart
	machine.target = instruction
	machine.run(cie)
	machine.initialRule = machine.rule
	machine.run(fde)
	if cie.failed || fde.failed {
		return nil
	}
	return &machine.rule
}

// readCIEHeader reads a CIE up to its program, and returns a machine that is set up to execute the program.
// hasAugmentationData means that the CIE's FDEs have a block of extra data before their own programs.
func readCIEHeader(cie *cursor) (machine *cfiMachine, hasAugmentationData bool) {
	cie.take(5) // Skip the id and the version.
	augmentation := cie.cString()
	machine = &cfiMachine{}
	machine.codeAlignment = cie.uleb128()
	machine.dataAlignment = cie.sleb128()
	machine.rule.returnRegister = cie.uleb128()

	letters, hasAugmentationData := strings.CutPrefix(augmentation, "z")
	if !hasAugmentationData {
		return machine, false
	}
	data := cursor{data: cie.block()}
	for _, letter := range letters {
		switch letter {
		case 'R':
			machine.pointerEncoding = data.unsigned(1)
		case 'P': // Skip the personality routine, which serves exceptions.
			data.pointer(data.unsigned(1))
		case 'L': // Skip the encoding of the language-specific data.
			data.take(1)
		case 'S':
			machine.rule.isSignalFrame = true
		}
	}
	return machine, true
}
