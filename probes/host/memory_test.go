package host

import "testing"

func TestMemoryRoomIsBelowTheTightestLimit(t *testing.T) {
	for name, c := range map[string]struct {
		files     map[string]string
		want      int64
		isLimited bool
	}{
		"a Slurm job under cgroup v2": {want: 300, isLimited: true, files: map[string]string{
			"proc/self/cgroup":                   "0::/job/step\n",
			"sys/fs/cgroup/job/step/memory.max":  "max\n",
			"sys/fs/cgroup/job/step/memory.stat": "anon 100\n",
			"sys/fs/cgroup/job/memory.max":       "2000\n",
			"sys/fs/cgroup/job/memory.high":      "1000\n",
			"sys/fs/cgroup/job/memory.stat":      "anon 600\nfile 350\nshmem 100\nanon_thp 50\n",
		}},
		"a container under cgroup v1": {want: 700, isLimited: true, files: map[string]string{
			"proc/self/cgroup":                           "4:memory:/docker/1\n3:cpu:/docker/1\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
			"sys/fs/cgroup/memory/memory.stat":           "rss 1\ntotal_rss 200\ntotal_shmem 100\ntotal_cache 500\n",
		}},
		"no limit": {files: map[string]string{
			"proc/self/cgroup":                           "4:memory:/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
		}},
	} {
		if room, isLimited := treeOf(t, c.files).MemoryRoom(); room != c.want || isLimited != c.isLimited {
			t.Errorf("%s: the room is %d, %v; want %d, %v", name, room, isLimited, c.want, c.isLimited)
		}
	}
}
