package procfs

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func expect[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

// statFields are the fields after the name.
const statFields = " Z 7 8 9 0 -1 4194304 80 0 0 0 150 25 3 4 20 0 12 0 987654 2703360 272 18446744073709551615" +
	" 1 2 3 0 0 0 0 4096 16386 0 0 0 17 1 0 0 0 0 0 4 5 6 7 8 9 10 768\n"

func TestStat(t *testing.T) {
	for _, name := range []string{"python", "pt_data worker", "a) R 1 (b", "((", ")", "two\nlines", ""} {
		got, err := parseStat("4411 (" + name + ")" + statFields)
		expect(t, "error", err, nil)
		expect(t, name, got, Stat{
			Name: name, State: "Z", Parent: 7, Group: 8, Threads: 12, Start: 987654,
			UserTime: 1500 * time.Millisecond, SystemTime: 250 * time.Millisecond, ChildCPU: 70 * time.Millisecond,
			IgnoredSignals: 4096, CaughtSignals: 16386, ExitStatus: 3 << 8,
		})
	}
	withoutExitStatus, err := parseStat("1 (old)" + strings.TrimSuffix(statFields, " 768\n"))
	if err != nil || withoutExitStatus.ExitStatus != 0 {
		t.Errorf("an old kernel gives %+v, %v", withoutExitStatus, err)
	}
	withNewFields, _ := parseStat("1 (new)" + strings.TrimSpace(statFields) + " 1 2\n")
	expect(t, "a kernel with more fields", withNewFields.ExitStatus, 3<<8)
	for _, text := range []string{"", "1 python" + statFields, "1 )python(" + statFields, "1 (cut) S 1 2 3"} {
		if _, err := parseStat(text); !errors.Is(err, ErrMalformed) {
			t.Errorf("%q gives %v", text, err)
		}
	}
}

const mapsText Maps = `00400000-00401000 r--p 00000000 fe:00 1312                       /opt/my env/bin/python
00401000-00402000 r-xp 00001000 fe:00 1312                       /opt/my env/bin/python
00500000-00501000 rw-p 00000000 00:00 0 
7f0000000000-7f0000001000 rw-s 00000000 00:1a 77                 /dev/shm/nccl-a1 (deleted)
not a mapping
ffffffffff600000-ffffffffff601000 --xp 00000000 00:00 0          [vsyscall]
`

func TestMaps(t *testing.T) {
	expect(t, "all", slices.Collect(mapsText.All()), []Mapping{
		{0x400000, 0x401000, "r--p", 0, "fe:00 1312", "/opt/my env/bin/python"},
		{0x401000, 0x402000, "r-xp", 0x1000, "fe:00 1312", "/opt/my env/bin/python"},
		{0x500000, 0x501000, "rw-p", 0, "00:00 0", ""},
		{0x7f0000000000, 0x7f0000001000, "rw-s", 0, "00:1a 77", "/dev/shm/nccl-a1 (deleted)"},
		{0xffffffffff600000, 0xffffffffff601000, "--xp", 0, "00:00 0", "[vsyscall]"},
	})
	expect(t, "a path with a space", mapsText.Paths("my env"), []string{"/opt/my env/bin/python"})
	expect(t, "a removed file", mapsText.Paths("/dev/shm/"), []string{"/dev/shm/nccl-a1 (deleted)"})
	expect(t, "a part outside the path", mapsText.Paths("fe:00"), nil)
	expect(t, "a name that is no file", mapsText.Paths("vsyscall"), nil)
	expect(t, "without CUDA", mapsText.HasCUDADriver(), false)
	expect(t, "with CUDA", Maps("1-2 r-xp 0 fe:00 9 /usr/lib/libcuda.so.550.54\n").HasCUDADriver(), true)
}

func TestSmaps(t *testing.T) {
	const text = `1000-2000 r--p 00000000 fe:00 1 /my lib: one.so
Size:                  4 kB
Anonymous:             0 kB
AnonHugePages:         0 kB
VmFlags: rd mr mw me
2000-3000 r-xp 00001000 fe:00 1 /silent.so
Size:                  4 kB
3000-5000 r--p 00002000 fe:00 1 /relocated.so (deleted)
Anonymous:             8 kB
garbled
Anonymous:             0 kB
`
	expect(t, "entries", slices.Collect(parseSmaps(text)), []MappingUsage{
		{Mapping{0x1000, 0x2000, "r--p", 0, "fe:00 1", "/my lib: one.so"}, 0},
		{Mapping{0x3000, 0x5000, "r--p", 0x2000, "fe:00 1", "/relocated.so (deleted)"}, 8192},
	})
}

func TestFDInfo(t *testing.T) {
	got, err := parseFDInfo("pos:\t4096\nflags:\t02001\nlock:\t1: FLOCK  ADVISORY  WRITE 1 fe:00:2 0 EOF")
	expect(t, "error", err, nil)
	expect(t, "info", got, FDInfo{Offset: 4096, Flags: syscall.O_WRONLY | syscall.O_APPEND})
	_, err = parseFDInfo("")
	expect(t, "an empty file", err, ErrMalformed)
}

func TestSyscall(t *testing.T) {
	for text, want := range map[string]Syscall{
		"running\n":          {Running: true},
		"-1 0x7ffc 0x4010\n": {SP: 0x7ffc, PC: 0x4010},
		"202 0x1 0x2 0x3 0x4 0x5 0xffffffffffffffff 0x7ffc 0x4010\n": {
			InCall: true, Number: 202, Args: [6]uint64{1, 2, 3, 4, 5, 1<<64 - 1}, SP: 0x7ffc, PC: 0x4010,
		},
	} {
		expect(t, text, parseSyscall(text), want)
	}
}

func TestCounters(t *testing.T) {
	io := "rchar: 1\nwchar: 2\nsyscr: 3\nsyscw: 4\nread_bytes: 5\nwrite_bytes: 6\ncancelled_write_bytes: 7\n"
	expect(t, "io", parseIO(io), IO{Read: 1, Written: 2, Stored: 6})
	status := "Name:\tvoluntary_ctxt_switches: 9\nvoluntary_ctxt_switches:\t150\nnonvoluntary_ctxt_switches:\t545\n"
	expect(t, "status", parseStatus(status), Status{VoluntarySwitches: 150, InvoluntarySwitches: 545})
	expect(t, "schedstat", parseSchedstat("1500 20 3\n"), Schedstat{OnCPU: 1500, WaitingForCPU: 20})
	expect(t, "no schedstat", parseSchedstat(""), Schedstat{})
}

func TestWchan(t *testing.T) {
	expect(t, "asleep", parseWchan("futex_wait_queue"), "futex_wait_queue")
	expect(t, "running", parseWchan("0"), "")
}

func TestMounts(t *testing.T) {
	mounts := parseMounts(`overlay / overlay rw 0 0
systemd-1 /data autofs rw 0 0
server:/export /data nfs4 rw 0 0
tmpfs /data/my\040cache tmpfs rw 0 0
cut short
`)
	for path, want := range map[string]Mount{
		"/etc/passwd":      {"/", "overlay"},
		"/database":        {"/", "overlay"},
		"/data":            {"/data", "nfs4"},
		"/data/shard.tar":  {"/data", "nfs4"},
		"/data/my cache/x": {"/data/my cache", "tmpfs"},
	} {
		expect(t, path, mounts.Holding(path), want)
	}
	expect(t, "no mounts", Mounts(nil).Holding("/x"), Mount{})
}

func TestLockHolder(t *testing.T) {
	const locks = `1: POSIX  ADVISORY  WRITE 10 fe:00:91312 0 EOF
2: -> FLOCK  ADVISORY  WRITE 4412 fe:00:1312 0 EOF
2: FLOCK  ADVISORY  WRITE 4411 fe:00:1312 0 EOF
3: OFDLCK ADVISORY  WRITE -1 fe:00:55 0 EOF
`
	for inode, want := range map[uint64]int{1312: 4411, 91312: 10, 312: 0, 55: 0} {
		expect(t, "holder", parseLockHolder(locks, inode), want)
	}
}

func TestCgroups(t *testing.T) {
	expect(t, "groups", parseCgroups("4:cpu,memory:/docker/x\nnonsense\n0::/kubepods/cri:containerd:a b\n"), []Cgroup{
		{Controllers: []string{"cpu", "memory"}, Path: "/docker/x"},
		{Path: "/kubepods/cri:containerd:a b"},
	})
}
