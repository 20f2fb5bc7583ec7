package e2e

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/record"
)

// contestant starts testdata/peers.py with two ranks, and for those that can, a timeout of 3 s.
func contestant(b *testing.B, name string, args ...string) (*home, *job) {
	_, err := os.Stat(toolsDir + "/peers/bin/ft_launcher")
	need(b, err == nil, "ft_launcher; see make bench")
	h := newHome(b, "plain")
	script, err := os.ReadFile("testdata/peers.py")
	must(b, err)
	command := torchrun(2, append([]string{h.write("train.py", string(script))}, args...)...)
	switch name {
	case "stepwatch":
		command = splitArgs("stepwatch --timeout 3 --startup-timeout 120", command...)
	case "ft", "ft-tuned":
		flags := "--max-restarts 1 --ft-rank-heartbeat-timeout 3 --ft-initial-rank-heartbeat-timeout 120 --ft-log-level WARNING"
		if name == "ft-tuned" {
			flags += " --ft-workload-check-interval 0.1 --monitor-interval 0.1"
		}
		command = slices.Concat(splitArgs("PYTHONPATH="+toolsDir+"/peers "+toolsDir+"/peers/bin/ft_launcher "+flags), command[1:], []string{"ft"})
	}
	return h, h.command(command...).start()
}

func (h *home) end(j *job) {
	eventually(h.t, "the end", func() bool {
		all := h.processes()
		for _, p := range all {
			p.Signal(9)
		}
		return len(all) == 0 && j.hasEnded()
	})
}

// BenchmarkRecovery times from a hang to the first new step, and takes ours apart.
func BenchmarkRecovery(b *testing.B) {
	m := measurements{}
	for b.Loop() {
		took := map[string]float64{}
		for _, name := range []string{"stepwatch", "ft", "ft-tuned"} {
			h, j := contestant(b, name)
			at := func(what string) float64 { return j.awaitNumber(`(?m)^` + what + ` (\S+)\n`) }
			took[name] = at("again-stepped") - at("hung")
			if m.add("s-"+name, took[name]); name == "stepwatch" {
				run := h.latestRun()
				events := map[record.Kind]float64{}
				for _, match := range regexp.MustCompile(`"time":"(\S+?)","event":"(\S+?)","attempt":1\b`).FindAllStringSubmatch(h.shell(0, "cat "+run.Dir+"/events.jsonl").stdout.String(), -1) {
					when, _ := time.Parse(time.RFC3339Nano, match[1])
					events[record.Kind(match[2])] = float64(when.UnixNano()) / 1e9
				}
				marks := []float64{
					at("hung"), at("hung") + 3, events[record.Stalled], events[record.AttemptEnded], float64(run.Attempts[1].Started.UnixNano()) / 1e9,
					at("again-started"), at("again-imported"), at("again-stepped"),
				}
				for i, part := range []string{"wait", "snapshot", "kill", "probe", "launcher", "imports", "first-step"} {
					m.add(fmt.Sprintf("s-%d-%s", i+1, part), marks[i+1]-marks[i])
				}
			}
			h.end(j)
		}
		m.add("x-ft", took["stepwatch"]/took["ft"])
		m.add("x-ft-tuned", took["stepwatch"]/took["ft-tuned"])
	}
	m.report(b)
}

// BenchmarkBeatAndMemory sums the memory of all but the ranks, just after their last step.
func BenchmarkBeatAndMemory(b *testing.B) {
	m := measurements{}
	for b.Loop() {
		ns, memory := map[string]float64{}, map[string]float64{}
		for _, name := range []string{"torchrun", "stepwatch", "ft"} {
			h, j := contestant(b, name, map[bool]string{true: "beats"}[name != "torchrun"])
			if j.awaitOutput(`hung`); name != "torchrun" {
				ns[name] = j.awaitNumber(`ns (\S+)\n`)
			}
			root, _ := proc.Find(j.Process.Pid)
			for _, p := range proc.WithDescendants(root) {
				rollup, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", p.PID))
				for _, match := range regexp.MustCompile(`(?m)^(Rss|Pss): +(\d+)`).FindAllStringSubmatch(string(rollup), -1) {
					if kib, _ := strconv.ParseFloat(match[2], 64); !slices.Contains(proc.Environ(p.PID), "WORLD_SIZE=2") && p.Name != "sw-stacks" {
						memory[name+match[1]] += kib / 1024
					}
				}
			}
			h.end(j)
		}
		m.add("ns-ft-beat", ns["ft"])
		m.add("x-ft-beat", ns["stepwatch"]/ns["ft"])
		for _, kind := range []string{"Rss", "Pss"} {
			ours, theirs := memory["stepwatch"+kind]-memory["torchrun"+kind], memory["ft"+kind]-memory["torchrun"+kind]
			m.add("MiB-added-"+kind, ours)
			m.add("MiB-ft-added-"+kind, theirs)
			m.add("x-ft-"+kind, ours/theirs)
		}
	}
	m.report(b)
}

func BenchmarkHook(b *testing.B) {
	h, m := newHome(b, "plain"), measurements{}
	for b.Loop() {
		j := h.run(0, "python", example("hook_cost.py"))
		m.add("us-per-step", j.awaitNumber(`us-per-step (.*)`))
		m.add("%-slower", j.awaitNumber(`percent-slower (.*)`))
	}
	m.report(b)
}

func BenchmarkMismatchToAction(b *testing.B) {
	m := measurements{}
	for b.Loop() {
		h := newHome(b, "plain")
		h.run(124, splitArgs("--max-restarts 0", torchrun(3, example("faults/hangs.py"), "different_collectives")...)...)
		m.add("s", h.onlyIncident().QuietSeconds)
	}
	m.report(b)
}
