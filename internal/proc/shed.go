package proc

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// DropCodePages unmaps the pages of our code and constants that starting up has touched, for a process that stays
// and uses few of them. Those that it needs come back from the page cache.
func DropCodePages() {
	if program, err := os.Readlink(self); err == nil {
		shed(program)
	}
}

// ShedLibraries does the same for all files. None may be loaded or unloaded meanwhile.
func ShedLibraries() { shed("/") }

func shed(prefix string) {
	smaps, _ := os.ReadFile("/proc/self/smaps")
	var start, end uintptr
	var unchanging bool
	for line := range strings.Lines(string(smaps)) {
		switch words := strings.Fields(line); {
		case len(words) > 1 && !strings.HasSuffix(words[0], ":"):
			_, err := fmt.Sscanf(words[0], "%x-%x", &start, &end)
			unchanging = err == nil && len(words) > 5 && strings.HasPrefix(words[5], prefix) && (words[1] == "r--p" || words[1] == "r-xp")
		case unchanging && len(words) > 1 && words[0] == "Anonymous:" && words[1] == "0": // or the loader has written to it
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_DONTNEED)
		}
	}
}
