package e2e

import (
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/record"
)

var (
	seed     = flag.Uint64("seed", 1, "of the fault campaign")
	rounds   = flag.Int("faults", len(faults), "the number of faults in the campaign")
	restarts = flag.Int("restarts", 60, "the number of restarts over which nothing may grow")
)

// round is one job, and one fault at a random moment of it.
type round struct {
	*home
	*rand.Rand
	jobs   []*job // the first leads
	reader *os.File
	output syncBuffer
}

// outcome is what must come of a fault.
type outcome int

const (
	unharmed  outcome = iota // the job ends in its first attempt
	restarted                // or in its second
	ended                    // the run ends by itself, in whatever way
)

var faults = []struct {
	name   string
	want   outcome
	inject func(*round)
}{
	{"a hang", restarted, func(r *round) { r.write("hang", "") }},
	{"a crash", restarted, func(r *round) { r.write("crash", "") }},
	{"a stopped rank", restarted, func(r *round) { r.rank().Signal(syscall.SIGSTOP) }},
	{"a killed rank", restarted, func(r *round) { r.rank().Signal(syscall.SIGKILL) }},
	{"a killed launcher", restarted, func(r *round) { r.parent(r.rank()).Signal(syscall.SIGKILL) }},
	{"a killed keeper", unharmed, func(r *round) { r.parent(r.parent(r.rank())).Signal(syscall.SIGKILL) }},
	{"a killed keeper, and a hang", restarted, func(r *round) { r.parent(r.parent(r.rank())).Signal(syscall.SIGKILL); r.write("hang", "") }},
	{"a killed stepwatch", ended, func(r *round) { r.inAHang(syscall.SIGKILL, r.jobs[0]) }},
	{"TERM in a snapshot, a kill or a backoff", ended, func(r *round) { r.inAHang(syscall.SIGTERM, r.jobs[0]) }},
	{"peers: a hang", restarted, func(r *round) { r.write("hang", "") }},
	{"peers: a crash", restarted, func(r *round) { r.write("crash", "") }},
	{"peers: a killed agent", ended, func(r *round) { r.inAHang(syscall.SIGKILL, r.jobs[1]) }},
	{"peers: TERM", ended, func(r *round) { r.inAHang(syscall.SIGTERM, r.jobs[0]) }},
	{"a leap of the clock", unharmed, func(r *round) { // as a suspension of the machine brings
		r.signalAll(syscall.SIGSTOP)
		r.pause(3, 5)
		r.signalAll(syscall.SIGCONT)
	}},
	{"a starved CPU", unharmed, func(r *round) {
		for _, p := range r.processes() {
			_ = syscall.Setpriority(syscall.PRIO_PROCESS, p.PID, 19)
		}
		r.shell(0, `for i in 1 2 3 4; do timeout 3 sh -c 'while :; do :; done' & done; wait`)
	}},
	{"a blocked stdout", unharmed, func(r *round) {
		r.output.mu.Lock()
		defer r.output.mu.Unlock()
		r.write("flood", "")
		r.pause(4, 6)
		must(r.t, os.Remove(r.path("flood")))
	}},
	{"a closed stdout", ended, func(r *round) { r.reader.Close() }},
	{"a full disk, and a hang", restarted, func(r *round) {
		_ = os.WriteFile(r.path("disk/filler"), make([]byte, 1<<20), 0o644)
		r.write("hang", "")
	}},
	{"a driver that hangs, and a hang", restarted, func(r *round) { r.write("fault", "nvml-hangs"); r.write("hang", "") }},
}

// pause is for a random time: here the moment is the input of the test.
func (r *round) pause(least, most float64) {
	time.Sleep(time.Duration((least + r.Float64()*(most-least)) * float64(time.Second)))
}

func (r *round) rank() proc.Process {
	pid, _ := strconv.Atoi(r.read(fmt.Sprint("pid-", r.IntN(2))))
	p, err := proc.Find(pid)
	must(r.t, err)
	return p
}

func (r *round) parent(child proc.Process) proc.Process {
	p, err := proc.Find(child.Parent)
	must(r.t, err)
	return p
}

func (r *round) signalAll(sig syscall.Signal) {
	all := r.processes()
	// The ranks wake first, as they would all at once.
	slices.SortFunc(all, func(a, b proc.Process) int { return b.PID - a.PID })
	for _, p := range all {
		p.Signal(sig)
	}
}

// inAHang sends a signal at any moment from a hang to the next attempt.
func (r *round) inAHang(sig syscall.Signal, j *job) {
	r.write("hang", "")
	r.pause(0, 4.5)
	j.signal(sig)
}

func (r *round) stepping(attempt int) {
	eventually(r.t, fmt.Sprint("the steps of attempt ", attempt), func() bool {
		journal := r.read("journal")
		return strings.Contains(journal, fmt.Sprintf("line %d 0 %d002", attempt, attempt)) && strings.Contains(journal, fmt.Sprintf("line %d 1 %d002", attempt, attempt))
	})
}

func (r *round) start(name string) {
	script, err := os.ReadFile("testdata/campaign.py")
	must(r.t, err)
	r.write("train.py", string(script))
	must(r.t, os.Mkdir(r.path("disk"), 0o755))
	if strings.Contains(name, "disk") {
		needRoot(r.t)
		must(r.t, syscall.Mount("small", r.path("disk"), "tmpfs", 0, "size=64k"))
		r.t.Cleanup(func() { must(r.t, syscall.Unmount(r.path("disk"), syscall.MNT_DETACH)) })
	} else if strings.Contains(name, "driver") {
		r.withFakeDriver("")
	}
	must(r.t, os.Chmod(r.path("disk"), 0o777))
	const flags = "stepwatch --dir disk --per-rank --timeout 2 --startup-timeout 120 --kill-after 0.5 --backoff 0.7 --probe-timeout 3 "
	if strings.HasPrefix(name, "peers") {
		r.withEnv("STEPWATCH_LEADER="+freeAddress(r.t), "STEPWATCH_NODES=2")
		for _, rank := range []string{"0", "1"} {
			r.jobs = append(r.jobs, r.command(splitArgs("RANK="+rank+" JOB_COMPLETION_INDEX="+rank+" "+flags+"python train.py")...))
		}
	} else {
		r.jobs = []*job{r.command(splitArgs(flags, "bash", "-c", `RANK=0 python train.py & RANK=1 python train.py & wait -n; code=$?; [ $((code % 127)) = 0 ] || exit $code; wait`)...)}
	}
	var writer *os.File
	r.reader, writer, err = os.Pipe()
	must(r.t, err)
	defer writer.Close()
	r.t.Cleanup(func() { r.reader.Close() })
	for _, j := range r.jobs {
		j.Stdout = writer
		j.start()
	}
}

// TestCampaign goes through the faults in turn. A failure names its round; -seed and -run repeat it.
func TestCampaign(t *testing.T) {
	t.Parallel()
	for n := range *rounds {
		fault := faults[n%len(faults)]
		t.Run(fmt.Sprint(n, " ", fault.name), func(t *testing.T) {
			r := &round{home: slowTest(t), Rand: rand.New(rand.NewPCG(*seed, uint64(n)))}
			r.start(fault.name)
			drained := make(chan struct{})
			go func() {
				_, _ = io.Copy(&r.output, r.reader)
				close(drained)
			}()
			r.stepping(1)
			eventually(t, "the first step in the record", func() bool { return strings.Contains(r.read("disk/events.jsonl"), "first-step") })
			if len(r.jobs) > 1 {
				eventually(t, "the agent", func() bool { return strings.Contains(r.read("disk/status.json"), `"rank":1`) })
			}
			r.pause(0, 1)
			fault.inject(r)
			r.finish(fault.want)
			<-drained
			r.verify(fault.want, !strings.Contains(fault.name, "closed") && fault.name != "a killed stepwatch" && !strings.Contains(fault.name, "agent"))
		})
	}
}

func (r *round) finish(want outcome) {
	switch want {
	case unharmed:
		r.pause(2.5, 3) // for a wrong verdict to show
	case restarted:
		r.stepping(2)
	case ended:
	}
	if want != ended {
		r.write("done", "")
		wantAllExit(0, r.jobs...)
	}
	eventually(r.t, "the end of all processes", func() bool {
		return len(r.processes()) == 0 && !slices.ContainsFunc(r.jobs, func(j *job) bool { return !j.hasEnded() })
	})
}

func (r *round) verify(want outcome, wholeOutput bool) {
	equal(r.t, "whether two attempts were alive at once", slices.Contains(strings.Fields(r.shell(0, "ls").stdout.String()), "overlap"), false)
	journal, output := r.read("journal"), r.output.String()
	for line := range strings.Lines(journal) {
		if wholeOutput && !strings.Contains(output, line) {
			r.t.Fatalf("%q is missing from the output", line)
		}
	}
	equal(r.t, "whether a healthy attempt was ended", strings.Contains(journal, "line 3 ") || want == unharmed && strings.Contains(journal, "line 2 "), false)
	run := decodeStdout[record.Run](r.run(0, "report", "--json", "disk"))
	r.run(0, "report", "--html", "page.html", "disk")
	for _, notice := range run.Notices {
		if notice.Kind == record.Signalled && run.Attempts[len(run.Attempts)-1].Started.After(notice.Time) {
			r.t.Error("the job was restarted after it was told to end")
		}
	}
}

func TestRestartsLeakNothing(t *testing.T) {
	h := slowTest(t).withFakeDriver("")
	// The job itself measures its supervisor, at the same point of an early and of the last attempt.
	address := freeAddress(t)
	j := h.start("--metrics-listen", address, "sh", "-c", fmt.Sprintf(`
		stepwatch beat --step $STEPWATCH_ATTEMPT
		case $STEPWATCH_ATTEMPT in 20 | %[1]d)
			python -c 'import sys, urllib.request as r; print(r.urlopen("http://%[2]s").read().decode())' >metrics
			us=/proc/$(cut -d' ' -f4 /proc/$PPID/stat)
			echo $(grep VmRSS $us/status | tr -dc 0-9) $(ls $us/fd | wc -l) $(sed -n 's/^go_goroutines //p' metrics)
		esac
		[ $STEPWATCH_ATTEMPT = %[1]d ]`, *restarts+20, address))
	<-j.done
	var early, late [3]int
	_, err := fmt.Sscan(j.wantExit(0).stdout.String(), &early[0], &early[1], &early[2], &late[0], &late[1], &late[2])
	must(t, err)
	t.Logf("KiB, descriptors and goroutines: %v, and %d restarts later %v", early, *restarts, late)
	for i, slack := range []int{6 << 10, 4, 6} {
		equal(t, fmt.Sprint("whether measure ", i, " has grown"), late[i] > early[i]+slack, false)
	}
}

// Ten times the usual size must be diagnosed as ever, in bounded memory.
func TestLargeJobs(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ script, shown string }{
		"80 ranks":               {`for r in $(seq 0 79); do RANK=$r sleep 600 & done; stepwatch beat; wait`, `ranks 0-79 +sleep`},
		"1,000 threads":          {`python -c 'import threading, time, stepwatch; threading.stack_size(1 << 18); [threading.Thread(target=time.sleep, args=[600]).start() for _ in range(1000)]; stepwatch.beat(); time.sleep(600)'`, `rank 0 is stuck`},
		"10,000 frames":          {`python -c 'import sys, time, stepwatch; sys.setrecursionlimit(99999); f = lambda n: f(n - 1) if n else (stepwatch.beat(), time.sleep(600)); f(10000)'`, `more frames`},
		"a gigabyte in one line": {`head -c 1G /dev/zero | tr '\0' x; stepwatch beat; sleep 600`, `rank 0 is stuck`},
	} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t)
			j := h.command("time", "-o", "peak", "-f", "%M", "stepwatch", "--timeout", "3", "--startup-timeout", "120", "--max-restarts", "0", "sh", "-c", c.script)
			j.Stdout = nil
			matches(t, j.start().wantExit(124).stderr.String(), c.shown)
			words := strings.Fields(h.read("peak"))
			kib, _ := strconv.Atoi(words[len(words)-1])
			t.Logf("the largest process had %d MiB", kib>>10)
			equal(t, "whether it is within 256 MiB", kib > 0 && kib <= 256<<10, true)
		})
	}
}
