package host

import (
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/procfs"
)

// OOMKills counts the processes in our control group that were killed for lack of memory. Unlike the kernel's log,
// this counter can be read by every user.
func (r Root) OOMKills() int {
	for _, file := range r.oomCounterFiles() {
		words := strings.Fields(readText(file))
		key := slices.Index(words, "oom_kill")
		if key >= 0 && key+1 < len(words) {
			count, _ := strconv.Atoi(words[key+1])
			return count
		}
	}
	return 0
}

// oomCounterFiles lists the files that may hold the counter, for cgroup v2 and v1.
func (r Root) oomCounterFiles() (files []string) {
	for _, group := range procfs.OwnCgroups(string(r)) {
		// A container may see its own group as the root, while the group's path is the one that the host uses.
		for _, dir := range []string{group.Path, "/"} {
			switch {
			case len(group.Controllers) == 0:
				files = append(files, r.path("sys/fs/cgroup", dir, "memory.events"))
			case slices.Contains(group.Controllers, "memory"):
				files = append(files, r.path("sys/fs/cgroup/memory", dir, "memory.oom_control"))
			}
		}
	}
	return files
}
