package host

import (
	"bufio"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/internal/procfs"
)

const (
	pointerSize  = 8
	maxVariables = 1 << 14
	// maxVariableSize is the kernel's limit for one variable of a new program.
	maxVariableSize = 128 << 10
)

var cLibrary = lazy.Compile(`/(?:libc\.so\.\d+|libc-[\d.]+\.so|ld-musl-[^/]+)$`)

// EnvironReader reads the environments that processes have at present. A training script often sets
// NCCL's variables itself, and /proc/PID/environ shows only what the script was started with.
type EnvironReader struct {
	// offsets has the result of environOffset for each file, by its device and inode.
	offsets map[string]uint64
}

// Read follows the C library's variable "environ" in the memory of a process.
func (r *EnvironReader) Read(process procfs.Dir, maps procfs.Maps, memory io.ReaderAt) ([]string, error) {
	address := r.findEnviron(process, maps)
	if address == 0 {
		return nil, errors.New("cannot find the variable environ")
	}
	return readEnviron(memory, address)
}

// findEnviron returns the address of "environ", or 0. If the program has its own copy of the variable, the C library
// uses that copy too.
func (r *EnvironReader) findEnviron(process procfs.Dir, maps procfs.Maps) (address uint64) {
	program := process.Exe()
	for mapping := range maps.All() {
		if mapping.Offset != 0 || mapping.Path == "" {
			continue
		}
		isProgram := mapping.Path == program
		if !isProgram && (address != 0 || !cLibrary.Matches(mapping.Path)) {
			continue
		}
		offset := r.cachedOffset(mapping.FileID, process.InRoot(mapping.Path))
		if offset == 0 {
			continue
		}
		address = mapping.Start + offset
		if isProgram {
			break
		}
	}
	return address
}

func (r *EnvironReader) cachedOffset(fileID, path string) uint64 {
	if r.offsets == nil {
		r.offsets = map[string]uint64{}
	}
	offset, known := r.offsets[fileID]
	if !known {
		offset = environOffset(path)
		r.offsets[fileID] = offset
	}
	return offset
}

// environOffset returns how far "environ" lies from the start of a loaded ELF file, or 0 if the file
// does not define that variable.
func environOffset(path string) uint64 {
	file, err := elf.Open(path)
	if err != nil {
		return 0
	}
	defer file.Close()
	var base uint64
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_LOAD {
			base = segment.Vaddr - segment.Off
			break
		}
	}
	symbols, _ := file.DynamicSymbols()
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF && (symbol.Name == "environ" || symbol.Name == "__environ") {
			return symbol.Value - base
		}
	}
	return 0
}

// readEnviron reads a list of C strings that ends with a null pointer. A pointer to the list is stored at
// address. The process keeps running, so a list that the process is just replacing gives an error.
func readEnviron(memory io.ReaderAt, address uint64) (environ []string, err error) {
	var list uint64
	err = binary.Read(io.NewSectionReader(memory, int64(address), pointerSize), binary.NativeEndian, &list)
	if err != nil {
		return nil, err
	}
	pointers := bufio.NewReader(io.NewSectionReader(memory, int64(list), maxVariables*pointerSize))
	text := bufio.NewReaderSize(nil, 256)
	for {
		var pointer uint64
		err = binary.Read(pointers, binary.NativeEndian, &pointer)
		if err != nil {
			return nil, err
		}
		if pointer == 0 {
			return environ, nil
		}
		text.Reset(io.NewSectionReader(memory, int64(pointer), maxVariableSize))
		entry, err := text.ReadString(0)
		if err != nil {
			return nil, err
		}
		environ = append(environ, strings.TrimSuffix(entry, "\x00"))
	}
}
