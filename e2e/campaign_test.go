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
	campaignSeed   = flag.Uint64("seed", 1, "the random seed of the fault campaign")
	campaignRounds = flag.Int("faults", len(campaignFaults), "the number of faults in the campaign")
)

// TestCampaign injects the faults in turn, each into a job of its own and at a random moment. A subtest's name starts
// with the number of its round. To repeat a round that has failed, pass that name to -run, with the same -seed.
func TestCampaign(t *testing.T) {
	t.Parallel()
	for number := range *campaignRounds {
		fault := campaignFaults[number%len(campaignFaults)]
		t.Run(fmt.Sprint(number, " ", fault.name), func(t *testing.T) {
			r := &campaignRound{
				home:   slowTest(t),
				fault:  fault,
				random: rand.New(rand.NewPCG(*campaignSeed, uint64(number))),
			}
			r.startJobs()
			r.awaitFirstAttempt()
			r.sleepBetween(0, 1)
			fault.inject(r)
			r.finish()
			r.checkInvariants()
		})
	}
}

// faultOutcome is what must happen after a fault.
type faultOutcome int

const (
	// jobIsUnharmed means that the job succeeds in its first attempt.
	jobIsUnharmed faultOutcome = iota
	// jobIsRestarted means that the job succeeds in its second attempt.
	jobIsRestarted
	// runEnds means that the run ends by itself, with any exit code.
	runEnds
)

type campaignFault struct {
	name string
	// onPeers gives each of the two ranks a stepwatch of its own, as on two nodes.
	onPeers bool
	// prepare runs before the job starts. It may be nil.
	prepare func(*campaignRound)
	inject  func(*campaignRound)
	want    faultOutcome
	// mayLoseOutput is set if the fault removes a part of the path that the job's output takes.
	mayLoseOutput bool
}

var campaignFaults = []campaignFault{
	{name: "a hang", inject: (*campaignRound).hang, want: jobIsRestarted},
	{name: "a crash", inject: (*campaignRound).crash, want: jobIsRestarted},
	{
		name:   "a stopped rank",
		inject: func(r *campaignRound) { r.randomRank().Signal(syscall.SIGSTOP) },
		want:   jobIsRestarted,
	},
	{
		name:   "a killed rank",
		inject: func(r *campaignRound) { r.randomRank().Signal(syscall.SIGKILL) },
		want:   jobIsRestarted,
	},
	{
		name:   "a killed launcher",
		inject: func(r *campaignRound) { r.launcher().Signal(syscall.SIGKILL) },
		want:   jobIsRestarted,
	},
	{
		name:   "a killed keeper",
		inject: func(r *campaignRound) { r.keeper().Signal(syscall.SIGKILL) },
		want:   jobIsUnharmed,
	},
	{
		name: "a killed keeper, and a hang",
		inject: func(r *campaignRound) {
			r.keeper().Signal(syscall.SIGKILL)
			r.hang()
		},
		want: jobIsRestarted,
	},
	{
		name:          "a killed stepwatch",
		inject:        func(r *campaignRound) { r.signalDuringRecovery(r.jobs[0], syscall.SIGKILL) },
		want:          runEnds,
		mayLoseOutput: true,
	},
	{
		name:   "TERM in a snapshot, a kill or a backoff",
		inject: func(r *campaignRound) { r.signalDuringRecovery(r.jobs[0], syscall.SIGTERM) },
		want:   runEnds,
	},
	{name: "peers: a hang", onPeers: true, inject: (*campaignRound).hang, want: jobIsRestarted},
	{name: "peers: a crash", onPeers: true, inject: (*campaignRound).crash, want: jobIsRestarted},
	{
		name:          "peers: a killed agent",
		onPeers:       true,
		inject:        func(r *campaignRound) { r.signalDuringRecovery(r.jobs[1], syscall.SIGKILL) },
		want:          runEnds,
		mayLoseOutput: true,
	},
	{
		name:    "peers: TERM",
		onPeers: true,
		inject:  func(r *campaignRound) { r.signalDuringRecovery(r.jobs[0], syscall.SIGTERM) },
		want:    runEnds,
	},
	{name: "a leap of the clock", inject: (*campaignRound).suspendAll, want: jobIsUnharmed},
	{name: "a starved CPU", inject: (*campaignRound).starveCPU, want: jobIsUnharmed},
	{name: "a blocked stdout", inject: (*campaignRound).blockStdout, want: jobIsUnharmed},
	{
		name:          "a closed stdout",
		inject:        func(r *campaignRound) { r.stdoutReader.Close() },
		want:          runEnds,
		mayLoseOutput: true,
	},
	{
		name:    "a full disk, and a hang",
		prepare: (*campaignRound).mountSmallDisk,
		inject: func(r *campaignRound) {
			_ = os.WriteFile(r.path("disk/filler"), make([]byte, 1<<20), 0o644) // This fails once the disk is full.
			r.hang()
		},
		want: jobIsRestarted,
	},
	{
		name:    "a driver that hangs, and a hang",
		prepare: func(r *campaignRound) { r.withFakeDriver("") },
		inject: func(r *campaignRound) {
			r.write("fault", "nvml-hangs")
			r.hang()
		},
		want: jobIsRestarted,
	},
}

// campaignRound is one job with one fault. The job has two ranks of testdata/campaign.py, and its run folder is "disk".
type campaignRound struct {
	*home
	fault  campaignFault
	random *rand.Rand
	// jobs holds one stepwatch, or the leader and then the agent.
	jobs []*job
	// stdoutReader is the read end of the pipe that all jobs have as their standard output.
	stdoutReader *os.File
	stdout       syncBuffer
	// stdoutEnded is closed when the last output has been copied from stdoutReader to stdout.
	stdoutEnded chan struct{}
}

// campaignLauncher starts two ranks, and fails as soon as one rank fails, as torchrun would.
const campaignLauncher = `
	RANK=0 python train.py &
	RANK=1 python train.py &
	wait -n
	code=$?
	[ $code = 0 ] || [ $code = 127 ] || exit $code # 127 means that no rank was left to wait for.
	wait`

func (r *campaignRound) startJobs() {
	script, err := os.ReadFile("testdata/campaign.py")
	must(r.t, err)
	r.write("train.py", string(script))
	must(r.t, os.Mkdir(r.path("disk"), 0o755))
	if r.fault.prepare != nil {
		r.fault.prepare(r)
	}
	must(r.t, os.Chmod(r.path("disk"), 0o777))

	reader, writer, err := os.Pipe()
	must(r.t, err)
	defer writer.Close()
	r.t.Cleanup(func() { reader.Close() })
	r.stdoutReader = reader
	r.stdoutEnded = make(chan struct{})
	go func() {
		_, _ = io.Copy(&r.stdout, reader)
		close(r.stdoutEnded)
	}()

	r.jobs = r.newJobs()
	for _, j := range r.jobs {
		j.Stdout = writer
		j.start()
	}
}

func (r *campaignRound) newJobs() []*job {
	const stepwatch = "stepwatch --dir disk --per-rank --timeout 2 --startup-timeout 120" +
		" --kill-after 0.5 --backoff 0.7 --probe-timeout 3"
	if !r.fault.onPeers {
		return []*job{r.command(splitArgs(stepwatch, "bash", "-c", campaignLauncher)...)}
	}
	r.withEnv("STEPWATCH_LEADER="+freeAddress(r.t), "STEPWATCH_NODES=2")
	return []*job{
		r.command(splitArgs("RANK=0 JOB_COMPLETION_INDEX=0 "+stepwatch, "python", "train.py")...),
		r.command(splitArgs("RANK=1 JOB_COMPLETION_INDEX=1 "+stepwatch, "python", "train.py")...),
	}
}

// awaitFirstAttempt waits until both ranks take steps, and stepwatch knows of the steps and of any agent.
func (r *campaignRound) awaitFirstAttempt() {
	r.awaitSteps(1)
	eventually(r.t, "the first step in the record", func() bool {
		return strings.Contains(r.read("disk/events.jsonl"), "first-step")
	})
	if r.fault.onPeers {
		eventually(r.t, "the agent", func() bool { return strings.Contains(r.read("disk/status.json"), `"rank":1`) })
	}
}

// awaitSteps waits until both ranks have reached their second step of an attempt.
func (r *campaignRound) awaitSteps(attempt int) {
	secondStep := func(rank int) string { return fmt.Sprintf("line %d %d %d", attempt, rank, 1000*attempt+2) }
	eventually(r.t, fmt.Sprint("the steps of attempt ", attempt), func() bool {
		journal := r.read("journal")
		return strings.Contains(journal, secondStep(0)) && strings.Contains(journal, secondStep(1))
	})
}

// sleepBetween sleeps for a random time. The moment of a fault is an input of the test.
func (r *campaignRound) sleepBetween(minSeconds, maxSeconds float64) {
	seconds := minSeconds + r.random.Float64()*(maxSeconds-minSeconds)
	time.Sleep(time.Duration(seconds * float64(time.Second)))
}

func (r *campaignRound) findProcess(pid int) proc.Process {
	p, err := proc.Find(pid)
	must(r.t, err)
	return p
}

func (r *campaignRound) randomRank() proc.Process {
	pid, _ := strconv.Atoi(r.read(fmt.Sprint("pid-", r.random.IntN(2))))
	return r.findProcess(pid)
}

func (r *campaignRound) launcher() proc.Process { return r.findProcess(r.randomRank().Parent) }

func (r *campaignRound) keeper() proc.Process { return r.findProcess(r.launcher().Parent) }

func (r *campaignRound) hang() { r.write("hang", "") }

func (r *campaignRound) crash() { r.write("crash", "") }

// signalDuringRecovery makes the ranks hang, and signals a stepwatch at any moment from the hang to the next attempt.
func (r *campaignRound) signalDuringRecovery(j *job, sig syscall.Signal) {
	r.hang()
	r.sleepBetween(0, 4.5)
	j.signal(sig)
}

// suspendAll stops stepwatch and the job for longer than the timeout, as a suspension of the machine would.
func (r *campaignRound) suspendAll() {
	r.signalNewestFirst(syscall.SIGSTOP)
	r.sleepBetween(3, 5)
	r.signalNewestFirst(syscall.SIGCONT)
}

// signalNewestFirst signals the ranks before stepwatch. After a real suspension, no rank wakes later than stepwatch.
func (r *campaignRound) signalNewestFirst(sig syscall.Signal) {
	processes := r.processes()
	slices.SortFunc(processes, func(a, b proc.Process) int { return b.PID - a.PID })
	for _, p := range processes {
		p.Signal(sig)
	}
}

// starveCPU gives stepwatch and the job the lowest priority, and runs four busy loops for longer than the timeout.
func (r *campaignRound) starveCPU() {
	for _, p := range r.processes() {
		_ = syscall.Setpriority(syscall.PRIO_PROCESS, p.PID, 19)
	}
	r.shell(0, `
		for i in 1 2 3 4; do
			timeout 3 sh -c 'while :; do :; done' &
		done
		wait`)
}

// blockStdout stops reading the output for longer than the timeout, while the ranks print enough to fill the pipes.
func (r *campaignRound) blockStdout() {
	r.stdout.mu.Lock()
	defer r.stdout.mu.Unlock()
	r.write("flood", "")
	r.sleepBetween(4, 6)
	must(r.t, os.Remove(r.path("flood")))
}

func (r *campaignRound) mountSmallDisk() {
	needRoot(r.t)
	must(r.t, syscall.Mount("small", r.path("disk"), "tmpfs", 0, "size=64k"))
	r.t.Cleanup(func() { must(r.t, syscall.Unmount(r.path("disk"), syscall.MNT_DETACH)) })
}

// finish waits for the outcome that the fault must have, and then for the end of all processes and of their output.
func (r *campaignRound) finish() {
	switch r.fault.want {
	case jobIsUnharmed:
		r.sleepBetween(2.5, 3) // This is longer than the timeout, so a false alarm has time to show.
	case jobIsRestarted:
		r.awaitSteps(2)
	case runEnds:
	}
	if r.fault.want != runEnds {
		r.write("done", "")
		wantAllExit(0, r.jobs...)
	}
	isRunning := func(j *job) bool { return !j.hasEnded() }
	eventually(r.t, "the end of all processes", func() bool {
		return len(r.processes()) == 0 && !slices.ContainsFunc(r.jobs, isRunning)
	})
	<-r.stdoutEnded
}

// checkInvariants checks what must hold after any fault.
func (r *campaignRound) checkInvariants() {
	_, err := os.Stat(r.path("overlap"))
	equal(r.t, "whether two attempts were alive at once", err == nil, false)

	journal := r.read("journal")
	if !r.fault.mayLoseOutput {
		output := r.stdout.String()
		for line := range strings.Lines(journal) {
			if !strings.Contains(output, line) {
				r.t.Fatalf("%q is missing from the output", line)
			}
		}
	}

	hasAttempt := func(attempt int) bool { return strings.Contains(journal, fmt.Sprintf("line %d ", attempt)) }
	hasExtraAttempt := hasAttempt(3) || r.fault.want == jobIsUnharmed && hasAttempt(2)
	equal(r.t, "whether a healthy attempt was ended", hasExtraAttempt, false)

	run := decodeStdout[record.Run](r.run(0, "report", "--json", "disk"))
	r.run(0, "report", "--html", "page.html", "disk")
	for _, notice := range run.Notices {
		if notice.Kind == record.Signalled && run.Attempts[len(run.Attempts)-1].Started.After(notice.Time) {
			r.t.Error("the job was restarted after it was told to end")
		}
	}
}
