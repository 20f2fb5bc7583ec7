package coredump

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"runtime"
	"slices"
	"strings"
	"testing"
)

const (
	spinSymbol = "_ZN2at4cuda12_GLOBAL__N_111spin_kernelEl"
	spinName   = "at::cuda::(anonymous namespace)::spin_kernel"
	ncclSymbol = "_Z39ncclDevKernel_AllReduce_Sum_f32_RING_LL24ncclDevKernelArgsStorageILm4096EE"
	ncclName   = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"

	gridActive = 2
	// gridSize is the size of a grid's entry under driver 580.
	gridSize = 136
)

type testSection struct {
	header elf.Section64
	data   []byte
}

func encode(values ...any) []byte {
	var data []byte
	for _, value := range values {
		data, _ = binary.Append(data, binary.LittleEndian, value)
	}
	return data
}

// buildELF lays out a file as the driver does, with the table of sections last.
func buildELF(sections ...testSection) []byte {
	const headerSize = 64
	var body []byte
	headers := make([]elf.Section64, 1)
	for _, section := range sections {
		section.header.Off = uint64(headerSize + len(body))
		section.header.Size = uint64(len(section.data))
		headers = append(headers, section.header)
		body = append(body, section.data...)
	}
	header := elf.Header64{Machine: uint16(elf.EM_CUDA), Shoff: uint64(headerSize + len(body)), Shentsize: 64}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	if len(headers) < int(elf.SHN_LORESERVE) {
		header.Shnum = uint16(len(headers))
	} else {
		headers[0].Size = uint64(len(headers))
	}
	return encode(header, body, headers)
}

// image returns a module with functions that begin at this address, and are 0x100 bytes apart.
func image(address uint64, functions ...string) testSection {
	names := "\x00.text\x00"
	symbols := []elf.Sym64{{}, {Name: 1, Info: byte(elf.STT_SECTION), Value: address}}
	for i, name := range functions {
		value := address + uint64(i)*0x100
		symbols = append(symbols, elf.Sym64{Name: uint32(len(names)), Info: byte(elf.STT_FUNC), Value: value})
		names += name + "\x00"
	}
	return testSection{elf.Section64{Type: uint32(imageSection)}, buildELF(
		testSection{elf.Section64{Type: uint32(elf.SHT_STRTAB)}, []byte(names)},
		testSection{elf.Section64{Type: uint32(elf.SHT_SYMTAB), Link: 1, Entsize: elf.Sym64Size}, encode(symbols)},
	)}
}

func grid(address uint64, status uint32) []byte {
	entry := encode([7]uint64{3: address}, [3]uint32{2: status})
	return append(entry, make([]byte, gridSize-len(entry))...)
}

func gridTable(grids ...[]byte) testSection {
	return testSection{elf.Section64{Type: uint32(gridTableSection), Entsize: gridSize}, slices.Concat(grids...)}
}

// buildDump returns a dump with spinSymbol at 0x1000, ncclSymbol at 0x2000, and "scan" at 0x2100.
func buildDump(more ...testSection) []byte {
	deviceTable := testSection{elf.Section64{Type: uint32(deviceTableSection)}, make([]byte, 88)}
	brokenImage := testSection{elf.Section64{Type: uint32(imageSection)}, []byte("no ELF file")}
	modules := []testSection{deviceTable, brokenImage, image(0x1000, spinSymbol), image(0x2000, ncclSymbol, "scan")}
	return buildELF(append(modules, more...)...)
}

func read(dump []byte) ([]string, error) { return ReadKernels(bytes.NewReader(dump), int64(len(dump))) }

func TestReadKernels(t *testing.T) {
	for name, c := range map[string]struct {
		tables []testSection
		want   []string
	}{
		"one kernel":            {[]testSection{gridTable(grid(0x1000, gridActive))}, []string{spinName}},
		"a module's second one": {[]testSection{gridTable(grid(0x2100, gridActive))}, []string{"scan"}},
		"an idle GPU":           {[]testSection{gridTable()}, nil},
		"no grid table":         {nil, nil},
		"a pending grid":        {[]testSection{gridTable(grid(0x1000, gridPending))}, nil},
		"a finished grid":       {[]testSection{gridTable(grid(0x1000, gridTerminated))}, nil},
		"two GPUs": {
			[]testSection{
				gridTable(grid(0x2000, gridActive), grid(0x1000, gridActive)),
				gridTable(grid(0x2000, gridActive)),
			},
			[]string{spinName, ncclName},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := read(buildDump(c.tables...))
			if err != nil || !slices.Equal(got, c.want) {
				t.Errorf("got %q and %v, want %q", got, err, c.want)
			}
		})
	}
}

func TestBadDumpsAreErrors(t *testing.T) {
	good := buildDump(gridTable(grid(0x1000, gridActive)))
	patched := func(offset int, value any) []byte {
		dump := slices.Clone(good)
		copy(dump[offset:], encode(value))
		return dump
	}
	withUnknownKernel := buildDump(gridTable(grid(0x1000, gridActive), grid(7, gridActive)))
	gridTableHeader := len(good) - sectionHeaderSize
	for want, dump := range map[string][]byte{
		"it is not a CUDA ELF file":                   patched(18, uint16(elf.EM_X86_64)),
		"it lists no GPU":                             buildELF(gridTable()),
		"1 of its 2 kernels have no name":             withUnknownKernel,
		"it is truncated":                             patched(gridTableHeader+32, uint64(gridSize<<50)),
		"a table of 136 bytes has entries of 0 bytes": patched(gridTableHeader+56, uint64(0)),
	} {
		names, err := read(dump)
		if err == nil || err.Error() != "cannot read the core dump: "+want {
			t.Errorf("got %q and %v, want the error %q", names, err, want)
		}
	}
	for length := range good {
		names, err := read(good[:length])
		if err == nil {
			t.Fatalf("the first %d bytes of %d gave %q", length, len(good), names)
		}
	}
}

func TestADumpOfAFullGPUTakesLittleMemory(t *testing.T) {
	const registerSection = elf.SHT_LOUSER + 5
	threads := slices.Repeat([]testSection{{header: elf.Section64{Type: uint32(registerSection)}}}, 100_000)
	dump := buildDump(append(threads, gridTable(grid(0x2100, gridActive)))...)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	names, err := read(dump)
	runtime.ReadMemStats(&after)
	if err != nil || !slices.Equal(names, []string{"scan"}) {
		t.Errorf("got %q and %v, want scan", names, err)
	}
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 1<<20 {
		t.Errorf("reading has allocated %d bytes", allocated)
	}
}

func TestReadableName(t *testing.T) {
	const longTemplate = "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_21CUDAFunctorOnSelf_addIfEE" +
		"St5arrayIPcLm2EEEEviT0_T1_"
	for symbol, want := range map[string]string{
		spinSymbol:                spinName,
		ncclSymbol:                ncclName,
		"triton_poi_fused_add_0":  "triton_poi_fused_add_0",
		"_Z6reduceIfLi256EEvPT_":  "reduce<float, 256>",
		longTemplate:              "at::native::vectorized_elementwise_kernel",
		"red\x1b[31m\n":           "red?[31m?",
		strings.Repeat("k", 1000): strings.Repeat("k", 197) + "...",
	} {
		if got := readableName(symbol); got != want {
			t.Errorf("%q gave %q, want %q", symbol, got, want)
		}
	}
}

func FuzzReadKernels(f *testing.F) {
	f.Add(buildDump(gridTable()))
	f.Add(buildDump(gridTable(grid(0x1000, gridActive), grid(0x2000, gridActive))))
	f.Fuzz(func(t *testing.T, dump []byte) {
		names, err := read(dump)
		isBad := func(name string) bool { return len(name) > maxNameLength || strings.Map(printable, name) != name }
		if len(names) > maxNames || slices.ContainsFunc(names, isBad) || err != nil && names != nil {
			t.Errorf("got %q and %v", names, err)
		}
	})
}
