package stacks

import (
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v3/process"
)

// clockTick is the unit of the times in /proc/PID/stat. It is fixed on the architectures that we run on.
const clockTick = 10 * time.Millisecond

// maxOpenFiles bounds the descriptors that are examined per process.
const maxOpenFiles = 2048

// stat is /proc/PID/stat from its third field on.
type stat []string

func readStat(path string) (name string, fields stat) {
	text := readText(path)
	open, end := strings.IndexByte(text, '('), strings.LastIndexByte(text, ')')
	if open < 0 || end < open {
		return "", nil
	}
	return text[open+1 : end], strings.Fields(text[end+1:])
}

// ticks returns the time in field n, numbered as in proc(5).
func (s stat) ticks(n int) time.Duration {
	if len(s) < n-2 {
		return 0
	}
	return time.Duration(number(s[n-3])) * clockTick
}

// cpu adds up the user time in field n and the system time after it.
func (s stat) cpu(n int) time.Duration { return s.ticks(n) + s.ticks(n+1) }

func readThread(pid int, raw CapturedThread) Thread {
	name, fields := readStat(threadPath(pid, raw.ID, "stat"))
	thread := Thread{ID: raw.ID, Name: name, Samples: raw.Samples, Runnable: fields.cpu(14)}
	if len(fields) > 0 {
		thread.State = fields[0]
	}
	if wchan := readText(threadPath(pid, raw.ID, "wchan")); wchan != "0" {
		thread.Wchan = wchan
	}
	// Waiting for a CPU counts too, so that a busy thread looks busy on an overloaded node.
	if times := strings.Fields(readText(threadPath(pid, raw.ID, "schedstat"))); len(times) >= 2 {
		thread.Runnable = max(thread.Runnable, time.Duration(number(times[0])+number(times[1])))
	}
	return thread
}

func readUsage(pid int) (rss uint64, usage Usage) {
	p := process.Process{Pid: int32(pid)}
	if memory, err := p.MemoryInfo(); err == nil {
		rss = memory.RSS
	}
	for line := range strings.Lines(readText(procPath(pid, "io"))) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), ": "); key {
		case "rchar":
			usage.Read = uint64(number(value))
		case "write_bytes":
			usage.Stored = uint64(number(value))
		}
	}
	_, fields := readStat(procPath(pid, "stat"))
	usage.ChildCPU = fields.cpu(16)

	// Offsets, unlike sizes, are known without asking a file system, which may be the one that hangs.
	entries, _ := os.ReadDir(procPath(pid, "fd"))
	for _, entry := range entries[:min(len(entries), maxOpenFiles)] {
		path, _ := os.Readlink(procPath(pid, "fd/"+entry.Name()))
		if !strings.HasPrefix(path, "/") {
			continue
		}
		if info := strings.Fields(readText(procPath(pid, "fdinfo/"+entry.Name()))); len(info) >= 2 {
			usage.Files = append(usage.Files, OpenFile{FD: int(number(entry.Name())), Path: path, Offset: number(info[1])})
		}
	}
	return rss, usage
}

func readText(path string) string {
	data, _ := os.ReadFile(path)
	return strings.TrimSpace(string(data))
}

func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}
