package e2e

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"stepwatch/internal/proc"
)

// measurements holds a benchmark's values by unit, with one value for each iteration.
type measurements map[string][]float64

func (m measurements) add(unit string, value float64) { m[unit] = append(m[unit], value) }

// report gives the median of each unit in place of the usual ns/op, and logs the range of the values.
func (m measurements) report(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	var ranges []string
	for unit, values := range m {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
		ranges = append(ranges, fmt.Sprintf("%s from %.3g to %.3g", unit, values[0], values[len(values)-1]))
	}
	slices.Sort(ranges)
	b.Log(strings.Join(ranges, "; "))
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// awaitNumber waits for a pattern in the output, and returns the pattern's last group as a number.
func (j *job) awaitNumber(pattern string) float64 {
	value, err := strconv.ParseFloat(j.awaitOutput(pattern), 64)
	must(j.t, err)
	return value
}

// timeCommand runs a command, and returns the wall time and the CPU time. The CPU time includes the command's children.
func (h *home) timeCommand(args ...string) (wall, cpu time.Duration) {
	j := h.command(args...)
	start := time.Now()
	must(h.t, j.Run())
	return time.Since(start), j.ProcessState.UserTime() + j.ProcessState.SystemTime()
}

// procMemoryMiB returns a size from a file in /proc/PID, such as VmRSS from "status". It returns 0 if there is none.
func procMemoryMiB(pid int, file, key string) float64 {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	match := regexp.MustCompile(`(?m)^` + key + `:\s+(\d+) kB`).FindSubmatch(text)
	if match == nil {
		return 0
	}
	kib, _ := strconv.ParseFloat(string(match[1]), 64)
	return kib / 1024
}

func BenchmarkLaunchAndExit(b *testing.B) {
	h := newHome(b, "plain")
	m := measurements{}
	for b.Loop() {
		bare, _ := h.timeCommand("true")
		supervised, _ := h.timeCommand("stepwatch", "true")
		m.add("ms-overhead", milliseconds(supervised-bare))
	}
	m.report(b)
}

// BenchmarkBeat measures one beat of each client. Both programs print the nanoseconds that a beat takes.
func BenchmarkBeat(b *testing.B) {
	h := newHome(b, "plain")
	source := h.write("beat.c", `
#include "stepwatch.h"
int main(void) {
  clock_t start = clock();
  for (long i = 0; i < 10000000; i++) stepwatch_beat(i);
  printf("%f\n", (clock() - start) / 1e4);
}`)
	program := h.compile("gcc", "beat", "-O2", "-I../clients/c", source)
	const script = `
import time, stepwatch
start = time.perf_counter()
for step in range(1000000):
    stepwatch.beat(step)
print((time.perf_counter() - start) * 1000)`
	m := measurements{}
	for b.Loop() {
		m.add("ns/C-beat", h.run(0, program).awaitNumber(`(.*)\n`))
		m.add("ns/Python-beat", h.run(0, "python", "-c", script).awaitNumber(`(.*)\n`))
	}
	m.report(b)
}

// BenchmarkSupervising measures stepwatch's CPU time while 8 ranks take 50 steps a second for a minute. It then dumps
// the ranks' stacks, so that the peak of stepwatch's memory includes a dump.
func BenchmarkSupervising(b *testing.B) {
	const launcher = `
		for rank in 0 1 2 3 4 5 6 7; do
			RANK=$rank python -c "$0" &
		done
		wait`
	const rankScript = `
import os, time, stepwatch
os.write(1, b"up\n")
while True:
    stepwatch.beat()
    time.sleep(0.02)`
	const seconds = 60 // The time must be long, because the kernel reports CPU time in ticks of 10 ms.
	m := measurements{}
	for b.Loop() {
		h := newHome(b, "plain")
		j := h.start("sh", "-c", launcher, rankScript)
		j.awaitOutput(`(up\n){8}`)
		before, _ := proc.Find(j.Process.Pid)
		sleepSeconds(seconds)
		after, _ := proc.Find(j.Process.Pid)
		m.add("%-of-a-core", 100*(after.CPU-before.CPU).Seconds()/seconds)
		helpersMiB := 0.0
		for _, p := range proc.WithDescendants(after) {
			if strings.HasPrefix(p.Name, "sw-") {
				helpersMiB += procMemoryMiB(p.PID, "status", "VmRSS")
			}
		}
		h.run(0, "dump")
		m.add("MiB-supervisor-peak", procMemoryMiB(after.PID, "status", "VmHWM"))
		m.add("MiB-keeper-and-witness", helpersMiB)
		h.killJob(j)
	}
	m.report(b)
}

// BenchmarkStacksOfOneRank compares the CPU time of a dump with the CPU times of py-spy and gdb.
func BenchmarkStacksOfOneRank(b *testing.B) {
	h := newHome(b, "plain")
	pid := h.command("python", "-c", blockedRankScript).start().awaitOutput(`pid (\d+)\n`)
	m := measurements{}
	for b.Loop() {
		_, stepwatch := h.timeCommand("stepwatch", "dump", "--all", "--pid", pid)
		_, pySpy := h.timeCommand("py-spy", "dump", "--native", "--pid", pid)
		_, gdb := h.timeCommand("gdb", "-batch", "-p", pid, "-ex", "thread apply all bt")
		m.add("ms-CPU", milliseconds(stepwatch))
		m.add("x-less-than-py-spy", pySpy.Seconds()/stepwatch.Seconds())
		m.add("x-less-than-gdb", gdb.Seconds()/stepwatch.Seconds())
	}
	m.report(b)
}

func BenchmarkStacksOfEightRanks(b *testing.B) {
	// This script runs its arguments, and prints their peak memory and wall time. A small parent is needed, because a
	// child's peak starts from the memory of the process that has forked the child.
	const measure = `
import os, sys, time
start = time.time()
child = os.fork()
if child == 0:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.execvp(sys.argv[1], sys.argv[1:])
_, _, usage = os.wait4(child, 0)
print("peak", usage.ru_maxrss / 1024, "wall", (time.time() - start) * 1000)`
	h := newHome(b, "plain")
	command := []string{"python", "-S", "-c", measure, "stepwatch", "dump", "--all", "--pid"}
	for range 8 {
		pid := h.command("python", "-c", blockedRankScript).start().awaitOutput(`pid (\d+)\n`)
		command = append(command, pid)
	}
	m := measurements{}
	for b.Loop() {
		j := h.command(command...).start().wantExit(0)
		m.add("ms", j.awaitNumber(`wall (.*)`))
		m.add("MiB-larger-of-two-processes", j.awaitNumber(`peak (\S+)`))
	}
	m.report(b)
}

// BenchmarkRelay compares how fast stepwatch and cat pass a job's output on.
func BenchmarkRelay(b *testing.B) {
	h := newHome(b, "plain")
	h.shell(0, `yes 'a line of output of about the usual length, with the number 123456 in it' | head -c 300M >text`)
	m := measurements{}
	for b.Loop() {
		piped, _ := h.timeCommand("sh", "-c", "cat text | cat >/dev/null")
		relayed, _ := h.timeCommand("sh", "-c", "stepwatch cat text >/dev/null")
		m.add("x-the-speed-of-cat", piped.Seconds()/relayed.Seconds())
	}
	m.report(b)
}

// BenchmarkHook measures what the PyTorch hook adds to a training step.
func BenchmarkHook(b *testing.B) {
	h := newHome(b, "plain")
	m := measurements{}
	for b.Loop() {
		j := h.run(0, "python", example("hook_cost.py"))
		m.add("us-per-step", j.awaitNumber(`us-per-step (.*)`))
		m.add("%-slower", j.awaitNumber(`percent-slower (.*)`))
	}
	m.report(b)
}

// BenchmarkMismatchToAction measures how soon stepwatch acts when the ranks call different collectives.
func BenchmarkMismatchToAction(b *testing.B) {
	m := measurements{}
	for b.Loop() {
		h := newHome(b, "plain")
		command := torchrun(3, example("faults/hangs.py"), "different_collectives")
		h.run(124, splitArgs("--max-restarts 0", command...)...)
		m.add("s", h.onlyIncident().QuietSeconds)
	}
	m.report(b)
}
