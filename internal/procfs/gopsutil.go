package procfs

import (
	"context"
	"os"
	"path"
	"slices"

	"github.com/shirou/gopsutil/v3/common"
	"github.com/shirou/gopsutil/v3/load"
	"github.com/shirou/gopsutil/v3/mem"
	"github.com/shirou/gopsutil/v3/process"
)

// This file holds what gopsutil reads well. These parts of gopsutil are avoided:
//
//   - Children runs pgrep.
//   - CreateTime and BootTime have whole seconds, which cannot tell a reused pid or one boot from another.
//   - Name, Status and NumCtxSwitches also read cmdline when a name has 15 characters, and a stuck process can block
//     that read.
//   - Times, Ppid and Threads leave out the signal masks, the reaped children's time and the exit status of a stat
//     file, and read the file again for each figure.
//   - MemoryMaps leaves out addresses, and OpenFiles leaves out offsets and flags.
//   - disk.Partitions lists the mounts of pid 1, not those of the job. disk.Usage calls statfs, which blocks on a
//     stalled file server.

// gopsutilContext makes gopsutil ignore $HOST_PROC, which may name a /proc in which a pid means another process.
func gopsutilContext() context.Context {
	return context.WithValue(context.Background(), common.EnvKey, common.EnvMap{common.HostProcEnvKey: mountPoint})
}

// gopsutilProcess avoids process.NewProcess, which would read more files to find out when the process has started.
func (d Dir) gopsutilProcess() *process.Process {
	if d == Self {
		return &process.Process{Pid: int32(os.Getpid())}
	}
	return &process.Process{Pid: int32(decimal(path.Base(string(d))))}
}

// PIDs lists the processes of the machine, in ascending order.
func PIDs() []int {
	listed, _ := process.PidsWithContext(gopsutilContext())
	pids := make([]int, len(listed))
	for i, pid := range listed {
		pids[i] = int(pid)
	}
	slices.Sort(pids)
	return pids
}

// Exe returns the path of the process's program, as the process sees it.
func (d Dir) Exe() string {
	program, _ := d.gopsutilProcess().ExeWithContext(gopsutilContext())
	return program
}

// WorkingDir returns the process's working directory, as the process sees it.
func (d Dir) WorkingDir() string {
	directory, _ := d.gopsutilProcess().CwdWithContext(gopsutilContext())
	return directory
}

// Args returns the process's command line. It can block.
func (d Dir) Args() []string {
	args, _ := d.gopsutilProcess().CmdlineSliceWithContext(gopsutilContext())
	return args
}

// Environ returns the environment that the process was started with. It can block.
func (d Dir) Environ() []string {
	entries, _ := d.gopsutilProcess().EnvironWithContext(gopsutilContext())
	return slices.DeleteFunc(entries, func(entry string) bool { return entry == "" })
}

// RSS returns the resident memory of a process in bytes. gopsutil reads only the statm file for it, which holds
// counters and cannot block.
func RSS(pid int) uint64 {
	memory, err := Process(pid).gopsutilProcess().MemoryInfoWithContext(gopsutilContext())
	if err != nil {
		return 0
	}
	return memory.RSS
}

// HostUsage says how short of memory and of CPUs the whole machine is. A figure that cannot be read is zero. The
// limits of a container or a control group do not show here.
type HostUsage struct {
	MemoryBytes uint64 `json:"memory_bytes,omitempty"`
	// AvailableBytes is the kernel's estimate of the memory that programs can still get without swapping.
	AvailableBytes uint64 `json:"available_bytes,omitempty"`
	SwapUsedBytes  uint64 `json:"swap_used_bytes,omitempty"`
	// DirtyBytes counts the written file data that has not reached storage yet, such as that of a checkpoint.
	DirtyBytes uint64 `json:"dirty_bytes,omitempty"`
	// Load is the load average of the last minute. It counts the threads that are runnable or in state D.
	Load float64 `json:"load,omitempty"`
}

// ReadHostUsage reads meminfo and loadavg, which hold counters and cannot block.
func ReadHostUsage() HostUsage {
	var usage HostUsage
	ctx := gopsutilContext()
	if memory, err := mem.VirtualMemoryWithContext(ctx); err == nil {
		usage.MemoryBytes = memory.Total
		usage.AvailableBytes = memory.Available
		usage.SwapUsedBytes = memory.SwapTotal - min(memory.SwapFree, memory.SwapTotal)
		usage.DirtyBytes = memory.Dirty + memory.WriteBack
	}
	if average, err := load.AvgWithContext(ctx); err == nil {
		usage.Load = average.Load1
	}
	return usage
}
