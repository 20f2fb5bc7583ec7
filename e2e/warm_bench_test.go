package e2e

import (
	"fmt"
	"os"
	"testing"

	"stepwatch/internal/proc"
)

// BenchmarkStandby measures what a ready standby costs: the time of the job's steps with and without it, and its memory
// beside two and beside four ranks.
func BenchmarkStandby(b *testing.B) {
	script, err := os.ReadFile("testdata/peers.py")
	must(b, err)
	m := measurements{}
	for b.Loop() {
		milliseconds := map[string]float64{}
		for _, flag := range []string{"", "--warm-restart"} {
			h := newHome(b, "plain")
			j := h.start(splitArgs(flag, torchrun(2, h.write("train.py", string(script)), "wait", "steps")...)...)
			h.letComparedJobGoOn(flag != "")
			milliseconds[flag] = j.awaitNumber(`ms (\S+)\n`)
			h.killComparedJob(j)
		}
		m.add("ms/step", milliseconds[""])
		m.add("x-step-with-standby", milliseconds["--warm-restart"]/milliseconds[""])

		for _, ranks := range []int{2, 4} {
			h := newHome(b, "plain")
			train := torchrun(ranks, h.write("train.py", string(script)), "wait")
			j := h.start(splitArgs("--warm-restart", train...)...)
			standby := h.awaitStandby(1)
			m.add(fmt.Sprint("standbys-", ranks, "-ranks"), float64(len(descendantsNamed(j, proc.StandbyName))))
			for _, kind := range []string{"Rss", "Pss", "Anonymous"} {
				m.add(fmt.Sprint("MiB-", kind, "-", ranks, "-ranks"), procMemoryMiB(standby.PID, "smaps_rollup", kind))
			}
			h.killComparedJob(j)
		}
	}
	m.report(b)
}
