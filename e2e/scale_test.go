package e2e

import (
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"
)

var leakTestRestarts = flag.Int("restarts", 60, "the number of restarts over which nothing may grow")

func TestRestartsLeakNothing(t *testing.T) {
	// The job itself measures stepwatch, at the same point of an early attempt and of the last attempt. Every attempt
	// but the last fails. The job's parent is the keeper, whose parent is stepwatch.
	const script = `
		stepwatch beat --step $STEPWATCH_ATTEMPT
		case $STEPWATCH_ATTEMPT in $EARLY_ATTEMPT | $LAST_ATTEMPT)
			python -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())' $URL >metrics
			supervisor=/proc/$(cut -d' ' -f4 /proc/$PPID/stat)
			kib=$(grep VmRSS $supervisor/status | tr -dc 0-9)
			descriptors=$(ls $supervisor/fd | wc -l)
			goroutines=$(sed -n 's/^go_goroutines //p' metrics)
			echo $kib $descriptors $goroutines
		esac
		[ $STEPWATCH_ATTEMPT = $LAST_ATTEMPT ]`
	const earlyAttempt = 20
	h := slowTest(t).withFakeDriver("")
	address := freeAddress(t)
	h.withEnv(
		fmt.Sprint("EARLY_ATTEMPT=", earlyAttempt),
		fmt.Sprint("LAST_ATTEMPT=", earlyAttempt+*leakTestRestarts),
		"URL=http://"+address)
	j := h.start("--metrics-listen", address, "sh", "-c", script)
	<-j.done // A thousand restarts take longer than wantExit would wait.

	var early, late struct{ kib, descriptors, goroutines int }
	_, err := fmt.Sscan(j.wantExit(0).stdout.String(),
		&early.kib, &early.descriptors, &early.goroutines,
		&late.kib, &late.descriptors, &late.goroutines)
	must(t, err)
	t.Logf("stepwatch had %+v, and %d restarts later %+v", early, *leakTestRestarts, late)
	equal(t, "whether the memory has grown", late.kib > early.kib+6*1024, false)
	equal(t, "whether the number of descriptors has grown", late.descriptors > early.descriptors+4, false)
	equal(t, "whether the number of goroutines has grown", late.goroutines > early.goroutines+6, false)
}

// A job of ten times the usual size must get the usual diagnosis, in bounded memory.
func TestLargeJobs(t *testing.T) {
	t.Parallel()
	const manyRanks = `
		for rank in $(seq 0 79); do
			RANK=$rank sleep 600 &
		done
		stepwatch beat
		wait`
	const manyThreads = `python -c '
import threading, time, stepwatch
threading.stack_size(1 << 18)
for _ in range(1000):
    threading.Thread(target=time.sleep, args=[600]).start()
stepwatch.beat()
time.sleep(600)'`
	const deepStack = `python -c '
import sys, time, stepwatch
sys.setrecursionlimit(99999)
def recurse(depth):
    if depth:
        return recurse(depth - 1)
    stepwatch.beat()
    time.sleep(600)
recurse(10000)'`
	const longLine = `
		head -c 1G /dev/zero | tr '\0' x
		stepwatch beat
		sleep 600`
	for name, c := range map[string]struct{ script, wantMessage string }{
		"80 ranks":               {manyRanks, `ranks 0-79 +sleep`},
		"1,000 threads":          {manyThreads, `rank 0 is stuck`},
		"10,000 frames":          {deepStack, `more frames`},
		"a gigabyte in one line": {longLine, `rank 0 is stuck`},
	} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t)
			// GNU time writes the peak memory of the largest process, in KiB, as the last word of the file "peak".
			const prefix = "time -o peak -f %M stepwatch --timeout 3 --startup-timeout 120 --max-restarts 0"
			j := h.command(splitArgs(prefix, "sh", "-c", c.script)...)
			j.Stdout = nil
			matches(t, j.start().wantExit(124).stderr.String(), c.wantMessage)
			words := strings.Fields(h.read("peak"))
			kib, _ := strconv.Atoi(words[len(words)-1])
			t.Logf("the largest process had %d MiB", kib/1024)
			equal(t, "whether the peak is within 256 MiB", kib > 0 && kib <= 256*1024, true)
		})
	}
}
