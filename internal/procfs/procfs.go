// Package procfs is the only code that knows the paths and the formats of /proc. Begin with Dir, whose methods
// each read one file of a process or a thread. gopsutil.go holds the readers that gopsutil provides, and says why the
// others are our own.
//
// A process can end at any moment, and may belong to another user. Most readers therefore return a zero value for a
// file that cannot be read. No reader runs a program.
//
// Some files are read under the lock on a process's memory, which a stuck process can hold for ever. The comment of
// each such reader says that it can block, and its callers need a deadline.
package procfs

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

const mountPoint = "/proc"

// Dir is the directory of one process or of one thread.
type Dir string

// Self is the directory of the process that reads it.
const Self Dir = mountPoint + "/self"

// SelfExe is a path that names this program even after its file was replaced or removed.
const SelfExe = string(Self) + "/exe"

// Process returns the directory of a process.
func Process(pid int) Dir { return Dir(mountPoint + "/" + strconv.Itoa(pid)) }

// Thread returns the directory of one thread of a process.
func Thread(pid, tid int) Dir {
	return Dir(mountPoint + "/" + strconv.Itoa(pid) + "/task/" + strconv.Itoa(tid))
}

func (d Dir) path(name string) string { return string(d) + "/" + name }

// readText returns the content of a file, or "" if the file cannot be read.
func readText(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

// readLink returns the target of a symbolic link, or "" if the link cannot be read.
func readLink(path string) string {
	target, _ := os.Readlink(path)
	return target
}

// numberedEntries lists the entries of a directory whose names are numbers, in ascending order.
func numberedEntries(path string) []int {
	directory, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer directory.Close()
	names, _ := directory.Readdirnames(-1)
	numbers := make([]int, 0, len(names))
	for _, name := range names {
		if number, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers
}

// splitFields fills fields with the first words of text, and returns how many it has filled. Unlike strings.Fields,
// it allocates nothing.
func splitFields(text string, fields []string) int {
	count := 0
	for field := range strings.FieldsSeq(text) {
		if count == len(fields) {
			break
		}
		fields[count] = field
		count++
	}
	return count
}

// valueOf returns the value of a key in a text whose lines read "key: value", or "" if the key is missing.
func valueOf(text, key string) string {
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(line, ":")
		if strings.TrimSpace(name) == key {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// decimal returns the value of an unsigned decimal number, or 0 for any other text.
func decimal(text string) uint64 {
	value, _ := strconv.ParseUint(text, 10, 64)
	return value
}
