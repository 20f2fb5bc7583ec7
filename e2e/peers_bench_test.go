package e2e

// These benchmarks compare stepwatch with plain torchrun, and with ft_launcher from nvidia-resiliency-ext.

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/record"
)

// comparedTimeoutSeconds is the timeout for a hang, under both stepwatch and ft_launcher.
const comparedTimeoutSeconds = 3

// startComparedJob starts two ranks of testdata/peers.py. The launcher is "torchrun", "stepwatch" (around torchrun),
// "warm" (the same with --warm-restart), "ft" (ft_launcher) or "ft-tuned" (ft_launcher with short polling intervals).
func startComparedJob(b *testing.B, launcher string, args ...string) (*home, *job) {
	ftLauncher := toolsDir + "/peers/bin/ft_launcher"
	_, err := os.Stat(ftLauncher)
	need(b, err == nil, "ft_launcher; see make bench")
	h := newHome(b, "plain")
	script, err := os.ReadFile("testdata/peers.py")
	must(b, err)
	command := torchrun(2, append([]string{h.write("train.py", string(script))}, args...)...)
	switch launcher {
	case "stepwatch", "warm":
		prefix := fmt.Sprintf("stepwatch --timeout %d --startup-timeout 120", comparedTimeoutSeconds)
		if launcher == "warm" {
			prefix += " --warm-restart"
			command = append(command, "wait")
		}
		command = splitArgs(prefix, command...)
	case "ft", "ft-tuned":
		flags := fmt.Sprintf("--max-restarts 1 --ft-rank-heartbeat-timeout %d", comparedTimeoutSeconds) +
			" --ft-initial-rank-heartbeat-timeout 120 --ft-log-level WARNING"
		if launcher == "ft-tuned" {
			flags += " --ft-workload-check-interval 0.1 --monitor-interval 0.1"
		}
		prefix := []string{"PYTHONPATH=" + toolsDir + "/peers", ftLauncher}
		torchrunArgs := command[1:]
		torchrunArgs[slices.Index(torchrunArgs, "127.0.0.1:0")] = freeAddress(b) // ft_launcher needs a fixed port.
		command = slices.Concat(prefix, splitArgs(flags), torchrunArgs, []string{"ft"})
	}
	return h, h.command(command...).start()
}

// letComparedJobGoOn ends the wait of a job with the argument "wait", after its standby is ready if it has one.
func (h *home) letComparedJobGoOn(hasStandby bool) {
	if hasStandby {
		h.awaitStandby(1)
	}
	h.write("go-on", "")
}

// killComparedJob kills the home's processes until none is left, since a launcher may start new ones meanwhile.
func (h *home) killComparedJob(j *job) {
	eventually(h.t, "the end", func() bool {
		alive := h.processes()
		for _, p := range alive {
			p.Signal(syscall.SIGKILL)
		}
		return len(alive) == 0 && j.hasEnded()
	})
}

// awaitMilestone returns the Unix time, in seconds, that testdata/peers.py prints for a milestone.
func (j *job) awaitMilestone(name string) float64 {
	return j.awaitNumber(`(?m)^` + name + ` (\S+)\n`)
}

func unixSeconds(t time.Time) float64 { return float64(t.UnixNano()) / 1e9 }

// BenchmarkRecovery measures the time from a hang to the first step of the next attempt.
func BenchmarkRecovery(b *testing.B) {
	m := measurements{}
	for b.Loop() {
		seconds := map[string]float64{}
		sinceKill := map[string]float64{}
		for _, launcher := range []string{"stepwatch", "warm", "ft", "ft-tuned"} {
			h, j := startComparedJob(b, launcher)
			h.letComparedJobGoOn(launcher == "warm")
			seconds[launcher] = j.awaitMilestone("again-stepped") - j.awaitMilestone("hung")
			m.add("s-"+launcher, seconds[launcher])
			if launcher == "stepwatch" || launcher == "warm" {
				sinceKill[launcher] = m.addRecoveryStages(h, j, launcher)
			}
			h.killComparedJob(j)
		}
		m.add("x-ft", seconds["stepwatch"]/seconds["ft"])
		m.add("x-ft-tuned", seconds["stepwatch"]/seconds["ft-tuned"])
		m.add("x-warm-ft-tuned", seconds["warm"]/seconds["ft-tuned"])
		m.add("x-warm-cold-since-kill", sinceKill["warm"]/sinceKill["stepwatch"])
	}
	m.report(b)
}

// addRecoveryStages adds the duration of each stage of a recovery under stepwatch. It returns the seconds from the
// decision to kill to the first new step.
func (m measurements) addRecoveryStages(h *home, j *job, launcher string) (sinceKill float64) {
	run := h.latestRun()
	events := h.firstAttemptEventTimes(run)
	start := j.awaitMilestone("hung")
	stages := []struct {
		name string
		end  float64
	}{
		{"wait", start + comparedTimeoutSeconds},
		{"snapshot", events[record.Stalled]},
		{"kill", events[record.AttemptEnded]},
		{"probe", unixSeconds(run.Attempts[1].Started)},
		{"launcher", j.awaitMilestone("again-started")},
		{"imports", j.awaitMilestone("again-imported")},
		{"first-step", j.awaitMilestone("again-stepped")},
	}
	for i, stage := range stages {
		m.add(fmt.Sprintf("s-%s-%d-%s", launcher, i+1, stage.name), stage.end-start)
		start = stage.end
	}
	return j.awaitMilestone("again-stepped") - events[record.Stalled]
}

// firstAttemptEventTimes returns the Unix time, in seconds, of each kind of event in a run's first attempt.
func (h *home) firstAttemptEventTimes(run record.Run) map[record.Kind]float64 {
	events := h.shell(0, "cat "+run.Dir+"/events.jsonl").stdout.String()
	pattern := regexp.MustCompile(`"time":"(\S+?)","event":"(\S+?)","attempt":1\b`)
	times := map[record.Kind]float64{}
	for _, match := range pattern.FindAllStringSubmatch(events, -1) {
		when, _ := time.Parse(time.RFC3339Nano, match[1])
		times[record.Kind(match[2])] = unixSeconds(when)
	}
	return times
}

// BenchmarkBeatAndMemory compares the cost of a heartbeat, and the memory that each supervisor adds to torchrun's.
func BenchmarkBeatAndMemory(b *testing.B) {
	m := measurements{}
	for b.Loop() {
		plain := measureLauncherCost(b, "torchrun")
		stepwatch := measureLauncherCost(b, "stepwatch")
		ft := measureLauncherCost(b, "ft")
		m.add("ns-ft-beat", ft.beatNanoseconds)
		m.add("x-ft-beat", stepwatch.beatNanoseconds/ft.beatNanoseconds)
		for _, kind := range []string{"Rss", "Pss"} {
			addedByStepwatch := stepwatch.memoryMiB[kind] - plain.memoryMiB[kind]
			addedByFT := ft.memoryMiB[kind] - plain.memoryMiB[kind]
			m.add("MiB-added-"+kind, addedByStepwatch)
			m.add("MiB-ft-added-"+kind, addedByFT)
			m.add("x-ft-"+kind, addedByStepwatch/addedByFT)
		}
	}
	m.report(b)
}

type launcherCost struct {
	// beatNanoseconds is 0 for torchrun, which has no heartbeat.
	beatNanoseconds float64
	// memoryMiB holds the "Rss" and the "Pss" of all processes except the ranks, just after the ranks' last step.
	memoryMiB map[string]float64
}

func measureLauncherCost(b *testing.B, launcher string) launcherCost {
	hasHeartbeat := launcher != "torchrun"
	var args []string
	if hasHeartbeat {
		args = []string{"beats"}
	}
	h, j := startComparedJob(b, launcher, args...)
	j.awaitOutput(`hung`)
	cost := launcherCost{memoryMiB: map[string]float64{}}
	if hasHeartbeat {
		cost.beatNanoseconds = j.awaitNumber(`ns (\S+)\n`)
	}
	root, _ := proc.Find(j.Process.Pid)
	for _, p := range proc.WithDescendants(root) {
		isRank := slices.Contains(proc.Environ(p.PID), "WORLD_SIZE=2")
		if isRank || p.Name == "sw-stacks" {
			continue
		}
		for _, kind := range []string{"Rss", "Pss"} {
			cost.memoryMiB[kind] += procMemoryMiB(p.PID, "smaps_rollup", kind)
		}
	}
	h.killComparedJob(j)
	return cost
}
