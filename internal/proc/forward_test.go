package proc

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func pidsOf(processes []Process) []int {
	var pids []int
	for _, p := range processes {
		pids = append(pids, p.PID)
	}
	return pids
}

func TestTargetsOfASignal(t *testing.T) {
	const keeper, script, torchrun, rank0, rank1, worker, daemon = 10, 11, 12, 13, 14, 15, 16
	tree := &Tree{keeper: Process{PID: keeper}, command: Process{PID: script}}
	job := []Process{
		{PID: script, Parent: keeper},
		{PID: daemon, Parent: keeper},
		{PID: torchrun, Parent: script, caught: signalSetOf(unix.SIGTERM), ignored: signalSetOf(unix.SIGHUP)},
		{PID: rank0, Parent: torchrun, caught: signalSetOf(unix.SIGUSR1)},
		{PID: rank1, Parent: torchrun},
		{PID: worker, Parent: rank0, caught: signalSetOf(unix.SIGUSR1)},
	}
	for _, c := range []struct {
		name      string
		signal    syscall.Signal
		processes []Process
		ranks     []int
		want      []int
	}{
		{"a handler passes the signal on", unix.SIGTERM, job, nil, []int{script, torchrun}},
		{"an ignored signal goes no further", unix.SIGHUP, job, nil, []int{script, torchrun}},
		{"nobody handles the signal", unix.SIGQUIT, job, nil, []int{script, torchrun, rank0, worker, rank1}},
		{"a notification goes to the topmost handler", unix.SIGUSR1, job, nil, []int{rank0}},
		{"a notification goes to the ranks", unix.SIGUSR2, job, []int{rank0, rank1}, []int{rank0, rank1}},
		{"a notification falls back on the command", unix.SIGUSR2, job, nil, []int{script}},
		{"only a daemon is left", unix.SIGTERM, job[1:2], nil, []int{daemon}},
	} {
		targets := tree.targetsOf(c.signal, c.processes, func() []int { return c.ranks })
		expect(t, c.name, pidsOf(targets), c.want)
	}
}

func TestGroupSignalIsNotSentTwice(t *testing.T) {
	const jobGroup, otherGroup = 1 << 30, 1<<30 + 1
	tree := &Tree{inOwnGroup: true, jobControl: jobControl{jobGroup: jobGroup}}
	processes := []Process{
		{PID: 1, Group: unix.Getpgrp()},
		{PID: 2, Group: otherGroup},
		{PID: 3, Group: otherGroup},
		{PID: 4, Group: jobGroup},
	}
	missed := tree.missedByGroupSignal(unix.SIGTERM, time.Now(), processes[:2], processes)
	expect(t, "the target outside our group, and the job's own group", pidsOf(missed), []int{2, 4})
}

func TestSignalLogMatchesEachEntryOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log signalLog
		start := time.Now()
		expect(t, "an empty log", log.consume(unix.SIGTERM, start), false)
		log.add(unix.SIGTERM)
		expect(t, "another signal", log.consume(unix.SIGINT, start), false)
		expect(t, "an old entry", log.consume(unix.SIGTERM, start.Add(2*maxUnmatchedAge)), false)
		expect(t, "the first match", log.consume(unix.SIGTERM, start.Add(time.Second)), true)
		expect(t, "a second match", log.consume(unix.SIGTERM, start.Add(time.Second)), false)
		expect(t, "a merged signal", log.consume(unix.SIGTERM, start.Add(broadcastWindow/2)), true)
	})
}

func TestWhichSignalsGoToTheEventLoop(t *testing.T) {
	for sig, want := range map[syscall.Signal]bool{unix.SIGINT: true, unix.SIGALRM: true, unix.SIGXCPU: false} {
		expect(t, sig.String(), isForEventLoop(receivedSignal{signal: sig, fromKernel: true}, nil), want)
	}
	expect(t, "an unknown sender", isForEventLoop(receivedSignal{signal: unix.SIGTERM}, &Tree{}), true)

	const exitedSender = 1 << 30
	tree := &Tree{history: newProcessHistory()}
	tree.history.recordReapedByKeeper(exitedSender)
	fromJob := func(sig syscall.Signal) bool {
		return isForEventLoop(receivedSignal{signal: sig, sender: exitedSender}, tree)
	}
	expect(t, "the job's kill 0", fromJob(unix.SIGTERM), false)
	expect(t, "the job's INT", fromJob(unix.SIGINT), true)
	tree.BeginKill()
	expect(t, "the job's INT during our kill", fromJob(unix.SIGINT), false)
}

func TestGroupKillIsASeriesOfSignals(t *testing.T) {
	var kill groupKill
	start := time.Now()
	add := func(sender int, after time.Duration) bool {
		return kill.add(receivedSignal{sender: sender, time: start.Add(after)})
	}
	expect(t, "the first signal begins a series", add(1, 0), true)
	expect(t, "a signal within the gap begins a series", add(2, groupKillGap), false)
	expect(t, "the series", kill, groupKill{sender: 1, firstSignal: start, lastSignal: start.Add(groupKillGap)})
	expect(t, "a late signal begins a series", add(3, 3*groupKillGap), true)
}
