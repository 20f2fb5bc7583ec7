package procfs

import (
	"iter"
	"slices"
	"strconv"
	"strings"
)

// Mapping is one range of a process's address space.
type Mapping struct {
	Start       uint64
	End         uint64
	Permissions string // such as "r-xp"
	Offset      uint64 // of Start within the file
	// FileID is the device and the inode of the file, such as "fe:00 1312".
	FileID string
	// Path is the file's path, a name such as "[vdso]", or empty. The path of a removed file ends in " (deleted)".
	Path string
}

// Executable reports whether the mapping may hold code.
func (m Mapping) Executable() bool { return strings.Contains(m.Permissions, "x") }

// Maps is the text of a maps file. A PyTorch process has thousands of lines there, so only the lines that a caller
// asks for are parsed.
type Maps string

// Maps reads the maps file. It can block.
func (d Dir) Maps() Maps { return Maps(readText(d.path("maps"))) }

// All yields the mappings in the order of their addresses.
func (m Maps) All() iter.Seq[Mapping] {
	return func(yield func(Mapping) bool) {
		for line := range strings.Lines(string(m)) {
			if mapping, ok := parseMapping(line); ok && !yield(mapping) {
				return
			}
		}
	}
}

// Paths lists the mapped files that have part in their path. Adjacent mappings of one file count once.
func (m Maps) Paths(part string) []string {
	var paths []string
	for line := range strings.Lines(string(m)) {
		if !strings.Contains(line, part) {
			continue
		}
		mapping, _ := parseMapping(line)
		if strings.HasPrefix(mapping.Path, "/") && strings.Contains(mapping.Path, part) {
			paths = append(paths, mapping.Path)
		}
	}
	return slices.Compact(paths)
}

// HasCUDADriver reports whether the process has loaded the CUDA driver.
func (m Maps) HasCUDADriver() bool { return strings.Contains(string(m), "/libcuda.so") }

// parseMapping reads "START-END PERMISSIONS OFFSET DEVICE INODE PATH". The path is padded on its left, and may hold
// spaces.
func parseMapping(line string) (Mapping, bool) {
	addresses, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
	start, end, isRange := strings.Cut(addresses, "-")
	permissions, rest, _ := strings.Cut(rest, " ")
	offset, fileAndPath, _ := strings.Cut(rest, " ")
	device, rest, _ := strings.Cut(fileAndPath, " ")
	inode, path, _ := strings.Cut(rest, " ")
	if !isRange || inode == "" {
		return Mapping{}, false
	}
	return Mapping{
		Start:       hexadecimal(start),
		End:         hexadecimal(end),
		Permissions: permissions,
		Offset:      hexadecimal(offset),
		FileID:      fileAndPath[:len(device)+len(" ")+len(inode)],
		Path:        strings.TrimLeft(path, " "),
	}, true
}

func hexadecimal(text string) uint64 {
	value, _ := strconv.ParseUint(text, 16, 64)
	return value
}

// MappingUsage is one entry of a smaps file.
type MappingUsage struct {
	Mapping Mapping
	// AnonymousBytes counts the pages that no file backs. In a private mapping of a file, those are the pages that
	// the process or its loader has written to.
	AnonymousBytes uint64
}

// Smaps reads the smaps file, and yields its entries. It leaves out an entry that does not say how much of it is
// anonymous. It can block.
func (d Dir) Smaps() iter.Seq[MappingUsage] { return parseSmaps(readText(d.path("smaps"))) }

// parseSmaps reads entries that consist of a line as in a maps file, and of lines such as "Anonymous:  4 kB".
func parseSmaps(text string) iter.Seq[MappingUsage] {
	return func(yield func(MappingUsage) bool) {
		var mapping Mapping
		inEntry := false
		for line := range strings.Lines(text) {
			firstWord, rest, _ := strings.Cut(line, " ")
			if !strings.Contains(firstWord, ":") {
				mapping, inEntry = parseMapping(line)
				continue
			}
			if !inEntry || firstWord != "Anonymous:" {
				continue
			}
			kibibytes, err := strconv.ParseUint(strings.Trim(rest, " kB\n"), 10, 64)
			if err == nil && !yield(MappingUsage{Mapping: mapping, AnonymousBytes: kibibytes << 10}) {
				return
			}
		}
	}
}
