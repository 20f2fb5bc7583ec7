package procfs

import (
	"os"
	"strconv"
	"strings"
)

// BootID returns a text that is different after each boot of the kernel.
func BootID() string { return strings.TrimSpace(readText(mountPoint + "/sys/kernel/random/boot_id")) }

// PtraceScope returns the setting kernel.yama.ptrace_scope. It is 0, which restricts nothing, without Yama.
func PtraceScope() int {
	return int(decimal(strings.TrimSpace(readText(mountPoint + "/sys/kernel/yama/ptrace_scope"))))
}

// HasNVIDIADriver reports whether NVIDIA's kernel module is loaded.
func HasNVIDIADriver() bool {
	_, err := os.Stat(mountPoint + "/driver/nvidia")
	return err == nil
}

// LockHolder returns a process on this node that holds a lock on the file with this inode, or 0. The device is not
// compared, because overlays and btrfs show another device in /proc/locks than in stat.
func LockHolder(inode uint64) int { return parseLockHolder(readText(mountPoint+"/locks"), inode) }

// parseLockHolder reads lines such as "1: FLOCK ADVISORY WRITE 4411 fe:00:1312 0 EOF". The line of a process that
// waits for a lock has one more field. The pid is -1 for a lock that belongs to an open file and not to a process.
func parseLockHolder(text string, inode uint64) int {
	const pidField, fileField, holderFields = 4, 5, 8
	inodeSuffix := ":" + strconv.FormatUint(inode, 10)
	for line := range strings.Lines(text) {
		var fields [holderFields + 1]string
		isHolder := splitFields(line, fields[:]) == holderFields
		if isHolder && strings.HasSuffix(fields[fileField], inodeSuffix) {
			return int(decimal(fields[pidField]))
		}
	}
	return 0
}

// CPUVendor returns a name such as "AuthenticAMD", or "" on a machine that names no vendor. root is the directory
// that holds proc. It is empty except in tests. gopsutil's cpu.Info would also read two files in /sys for each CPU.
func CPUVendor(root string) string { return valueOf(readText(root+mountPoint+"/cpuinfo"), "vendor_id") }

// Cgroup is a control group to which a process belongs.
type Cgroup struct {
	// Controllers names the controllers of a cgroup v1 hierarchy. It is empty for cgroup v2.
	Controllers []string
	// Path is relative to the mount point of the hierarchy.
	Path string
}

// OwnCgroups lists the control groups of this process. root is as for CPUVendor.
func OwnCgroups(root string) []Cgroup { return parseCgroups(readText(root + Self.path("cgroup"))) }

// parseCgroups reads lines of the form "ID:CONTROLLER,CONTROLLER:PATH". The path may hold colons.
func parseCgroups(text string) []Cgroup {
	var groups []Cgroup
	for line := range strings.Lines(text) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 {
			continue
		}
		group := Cgroup{Path: fields[2]}
		if fields[1] != "" {
			group.Controllers = strings.Split(fields[1], ",")
		}
		groups = append(groups, group)
	}
	return groups
}
