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

// The benchmarks report their own measures, as medians over the iterations, and log their spread.

type measurements map[string][]float64

func (m measurements) add(unit string, value float64) { m[unit] = append(m[unit], value) }

func (m measurements) report(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	var spreads []string
	defer func() { b.Log(strings.Join(slices.Sorted(slices.Values(spreads)), "; ")) }()
	for unit, values := range m {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
		spreads = append(spreads, fmt.Sprintf("%s from %.3g to %.3g", unit, values[0], values[len(values)-1]))
	}
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func (j *job) awaitNumber(pattern string) float64 {
	value, err := strconv.ParseFloat(j.awaitOutput(pattern), 64)
	must(j.t, err)
	return value
}

// timed runs a command, and returns its wall time and the CPU time of it and its children.
func (h *home) timed(args ...string) (wall, cpu time.Duration) {
	j := h.command(args...)
	start := time.Now()
	must(h.t, j.Run())
	return time.Since(start), j.ProcessState.UserTime() + j.ProcessState.SystemTime()
}

func statusMiB(pid int, key string) float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	m := regexp.MustCompile(key + `:\s+(\d+) kB`).FindSubmatch(status)
	if m == nil {
		return 0
	}
	kib, _ := strconv.ParseFloat(string(m[1]), 64)
	return kib / 1024
}

func BenchmarkLaunchAndExit(b *testing.B) {
	h, m := newHome(b, "plain"), measurements{}
	for b.Loop() {
		bare, _ := h.timed("true")
		watched, _ := h.timed("stepwatch", "true")
		m.add("ms-overhead", milliseconds(watched-bare))
	}
	m.report(b)
}

func BenchmarkBeat(b *testing.B) {
	h, m := newHome(b, "plain"), measurements{}
	h.write("beat.c", `#include "stepwatch.h"
int main(void) { clock_t t = clock(); for (long i = 0; i < 10000000; i++) stepwatch_beat(i); printf("%f\n", (clock() - t) / 1e4); }`)
	program := h.compile("gcc", "beat", "-O2", "-I../clients/c", h.path("beat.c"))
	for b.Loop() {
		m.add("ns/C-beat", h.run(0, program).awaitNumber(`(.*)\n`))
		m.add("ns/Python-beat", h.run(0, "python", "-c", `
import time, stepwatch
start = time.perf_counter()
for step in range(1000000): stepwatch.beat(step)
print((time.perf_counter() - start) * 1000)`).awaitNumber(`(.*)\n`))
	}
	m.report(b)
}

// BenchmarkSupervising has 8 ranks take 50 steps a second for 10 s, and then looks at them.
func BenchmarkSupervising(b *testing.B) {
	m := measurements{}
	for b.Loop() {
		h := newHome(b, "plain")
		j := h.start("sh", "-c", `for r in 0 1 2 3 4 5 6 7; do RANK=$r python -c '
import os, time, stepwatch
os.write(1, b"up\n")
while True: stepwatch.beat(); time.sleep(0.02)' & done; wait`)
		j.awaitOutput(`(up\n){8}`)
		before, _ := proc.Find(j.Process.Pid)
		const seconds = 60 // the kernel reports CPU time in ticks of 10 ms
		sleepSeconds(seconds)
		after, _ := proc.Find(j.Process.Pid)
		m.add("%-of-a-core", 100*(after.CPU-before.CPU).Seconds()/seconds)
		helpers := 0.0
		for _, p := range proc.WithDescendants(after) {
			if strings.HasPrefix(p.Name, "sw-") {
				helpers += statusMiB(p.PID, "VmRSS")
			}
		}
		h.run(0, "dump")
		m.add("MiB-supervisor-peak", statusMiB(after.PID, "VmHWM"))
		m.add("MiB-keeper-and-witness", helpers)
		h.killJob(j)
	}
	m.report(b)
}

func BenchmarkStacksOfOneRank(b *testing.B) {
	h, m := newHome(b, "plain"), measurements{}
	pid := h.command("python", "-c", blockedRankScript).start().awaitOutput(`pid (\d+)\n`)
	for b.Loop() {
		_, ours := h.timed("stepwatch", "dump", "--all", "--pid", pid)
		_, spy := h.timed("py-spy", "dump", "--native", "--pid", pid)
		_, gdb := h.timed("gdb", "-batch", "-p", pid, "-ex", "thread apply all bt")
		m.add("ms-CPU", milliseconds(ours))
		m.add("x-less-than-py-spy", spy.Seconds()/ours.Seconds())
		m.add("x-less-than-gdb", gdb.Seconds()/ours.Seconds())
	}
	m.report(b)
}

func BenchmarkStacksOfEightRanks(b *testing.B) {
	h, m := newHome(b, "plain"), measurements{}
	args := []string{"stepwatch", "dump", "--all", "--pid"}
	for range 8 {
		args = append(args, h.command("python", "-c", blockedRankScript).start().awaitOutput(`pid (\d+)\n`))
	}
	for b.Loop() {
		// A fresh parent, since a child's peak starts from that of the process that has forked it.
		j := h.command(append([]string{"python", "-S", "-c", `
import os, sys, time
start = time.time()
child = os.fork()
if child == 0: os.dup2(os.open(os.devnull, os.O_WRONLY), 1); os.execvp(sys.argv[1], sys.argv[1:])
print("peak", os.wait4(child, 0)[2].ru_maxrss / 1024, "wall", (time.time() - start) * 1000)`}, args...)...).start().wantExit(0)
		m.add("ms", j.awaitNumber(`wall (.*)`))
		m.add("MiB-larger-of-two-processes", j.awaitNumber(`peak (\S+)`))
	}
	m.report(b)
}

func BenchmarkRelay(b *testing.B) {
	h, m := newHome(b, "plain"), measurements{}
	h.shell(0, `yes 'a line of output of about the usual length, with the number 123456 in it' | head -c 300M >text`)
	for b.Loop() {
		piped, _ := h.timed("sh", "-c", "cat text | cat >/dev/null")
		relayed, _ := h.timed("sh", "-c", "stepwatch cat text >/dev/null")
		m.add("x-the-speed-of-cat", piped.Seconds()/relayed.Seconds())
	}
	m.report(b)
}
