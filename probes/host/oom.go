package host

import (
	"slices"
	"strconv"
	"strings"
)

// OOMKills counts the processes in our control group that were killed for lack of memory. Unlike the
// kernel's log, it is open to all.
func (t Tree) OOMKills() int {
	for line := range strings.Lines(readText(t.path("proc/self/cgroup"))) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 {
			continue
		}
		var files []string
		// A container may see its own group as the root, under the host's name for it.
		for _, group := range []string{fields[2], "/"} {
			if fields[1] == "" {
				files = append(files, t.path("sys/fs/cgroup", group, "memory.events"))
			} else if slices.Contains(strings.Split(fields[1], ","), "memory") {
				files = append(files, t.path("sys/fs/cgroup/memory", group, "memory.oom_control"))
			}
		}
		for _, file := range files {
			words := strings.Fields(readText(file))
			if i := slices.Index(words, "oom_kill"); i >= 0 && i+1 < len(words) {
				count, _ := strconv.Atoi(words[i+1])
				return count
			}
		}
	}
	return 0
}
