package host

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/procfs"
)

// memoryFiles names the files and keys of one version of control groups.
type memoryFiles struct {
	mountPoint string
	limits     []string
	// usedKeys are the entries of memory.stat that the kernel cannot free without swap.
	usedKeys []string
}

var (
	memoryV2 = memoryFiles{"sys/fs/cgroup", []string{"memory.max", "memory.high"}, []string{"anon", "shmem"}}
	memoryV1 = memoryFiles{
		"sys/fs/cgroup/memory", []string{"memory.limit_in_bytes"}, []string{"total_rss", "total_shmem"},
	}
)

// noLimitV1 is below the huge number by which cgroup v1 says that there is no limit.
const noLimitV1 = 1 << 60

// MemoryRoom returns how many more bytes our processes can use before they meet the tightest limit of our control group
// and of the groups above it. isLimited is false if none of those groups has a limit.
func (r Root) MemoryRoom() (bytes int64, isLimited bool) {
	var headrooms []int64
	for _, group := range procfs.OwnCgroups(string(r)) {
		files := memoryV2
		if slices.Contains(group.Controllers, "memory") {
			files = memoryV1
		} else if len(group.Controllers) > 0 {
			continue
		}
		for dir := path.Join("/", group.Path); ; dir = path.Dir(dir) {
			headrooms = append(headrooms, files.headrooms(r.path(files.mountPoint, dir))...)
			if dir == "/" {
				break
			}
		}
	}
	if len(headrooms) == 0 {
		return 0, false
	}
	return slices.Min(headrooms), true
}

// headrooms returns the free bytes below each limit that one control group has.
func (f memoryFiles) headrooms(dir string) (headrooms []int64) {
	for _, file := range f.limits {
		headroom, err := strconv.ParseInt(readText(path.Join(dir, file)), 10, 64)
		if err != nil || headroom > noLimitV1 {
			continue
		}
		for line := range strings.Lines(readText(path.Join(dir, "memory.stat"))) {
			key, value, _ := strings.Cut(strings.TrimSpace(line), " ")
			if slices.Contains(f.usedKeys, key) {
				used, _ := strconv.ParseInt(value, 10, 64)
				headroom -= used
			}
		}
		headrooms = append(headrooms, headroom)
	}
	return headrooms
}
