package proc

import (
	"strings"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// DropCodePages gives back the pages of this program's code and constants that starting up has touched. It is for a
// process that runs for a long time and uses few of those pages. The pages that it needs come back from the page cache.
func DropCodePages() {
	if program := procfs.Self.Exe(); program != "" {
		dropReadOnlyPages(program)
	}
}

// DropAllMappedPages is like DropCodePages, but covers every mapped file, and so the shared libraries too. No library
// may be loaded or unloaded during the call.
func DropAllMappedPages() { dropReadOnlyPages("/") }

func dropReadOnlyPages(pathPrefix string) {
	for usage := range procfs.Self.Smaps() {
		mapping := usage.Mapping
		if strings.HasPrefix(mapping.Path, pathPrefix) && canBeReloaded(usage) {
			length := uintptr(mapping.End - mapping.Start)
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, uintptr(mapping.Start), length, unix.MADV_DONTNEED)
		}
	}
}

// canBeReloaded reports whether a mapping of a file equals that file, and will stay so. A read-only mapping has
// anonymous pages where the dynamic loader has written relocations, and dropping those pages would undo the writes.
func canBeReloaded(usage procfs.MappingUsage) bool {
	readOnly := usage.Mapping.Permissions == "r--p" || usage.Mapping.Permissions == "r-xp"
	return readOnly && usage.AnonymousBytes == 0
}
