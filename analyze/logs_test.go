package analyze

import (
	"fmt"
	"strings"
	"testing"
)

const (
	lostPeer  = "RuntimeError: Connection closed by peer"
	someSteps = "step 1, loss 3.0\nstep 2, loss 2.0\nstep 3, loss 1.9\nstep 4, loss 1.8\nstep 5, loss 1.7\n"
	timeLimit = "slurmstepd: error: *** JOB 7 ON gpu07 CANCELLED AT 2026-01-02T10:00:00 DUE TO TIME LIMIT ***\n"
	cancelled = "slurmstepd: error: *** STEP 7.0 ON gpu07 CANCELLED AT 2026-01-02T10:00:00 ***\n"
	fallenGPU = "Jan  2 10:00:00 gpu07 kernel: [99.1] NVRM: Xid (PCI:0000:3b:00): 79, pid=7, " +
		"GPU has fallen off the bus.\n"
	childError = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
)

func failing(rank int, exception string) string {
	return labelled(fmt.Sprintf("[rank%d]: ", rank), traceback(exception, "data.py", "load"))
}

// timeout returns what the watchdogs of some ranks print.
func timeout(operation string, number, size int, ranks ...int) (text string) {
	for _, rank := range ranks {
		text += fmt.Sprintf("[rank%d]:[E102 10:00:00.1 ProcessGroupNCCL.cpp:1] [Rank %[1]d] "+
			"Watchdog caught collective "+
			"operation timeout: WorkNCCL(SeqNum=%d, OpType=%s, NumelIn=%d, "+
			"NumelOut=1, Timeout(ms)=600000) ran for 1 ms\n",
			rank, number, operation, size)
	}
	return text
}

func status(rank int, group string, enqueued, completed int) string {
	return fmt.Sprintf("[rank%d]:[E102 10:00:00.1 ProcessGroupNCCL.cpp:1] "+
		"[PG ID %s PG GUID %[2]s(a) Rank 0] Received a dump "+
		"signal due to a collective timeout. "+
		"Last enqueued NCCL work: %d, last completed NCCL work: %d.\n", rank, group, enqueued, completed)
}

// tableRow returns a row of torchrun's table of failures, on a node whose ranks begin at 8.
func tableRow(rank, exitCode int) string {
	return fmt.Sprintf("[0]:\n  rank      : %d (local_rank: %d)\n  exitcode  : %d (pid: %d)\n",
		rank, rank-8, exitCode, 100+rank)
}

func log(parts ...string) []string { return []string{"slurm-7.out", strings.Join(parts, "")} }

func TestCrashesInLogs(t *testing.T) {
	checkCases(t, []testCase{
		{
			"a victim that prints first",
			"crash [2]: rank 2 failed with KeyError: 1; the exception was raised in load (data.py:5)" +
				"...slurm-7.out, line 12",
			log(failing(0, lostPeer), failing(2, "KeyError: 1"), childError),
		},
		{
			"the same error on all ranks", "oom [1]: rank 1 failed...ranks 0,2 have printed the same error",
			log(failing(1, "MemoryError: 1 GiB"), failing(0, "MemoryError: 2 GiB"), failing(2, "MemoryError: 3 GiB")),
		},
		{
			"a hardware error in an abort", "gpu-fault [3]: local rank 3 failed with CUDA error: uncorrectable ECC",
			log(failing(0, "RuntimeError: NCCL error"), "[default3]:  what():  CUDA error: uncorrectable ECC error\n"),
		},
		{
			"an error with no rank, and the launcher's table", "crash [9]: rank 9 failed with KeyError: 1",
			log(traceback("KeyError: 1", "a.py", "f"), "failed (exitcode: 1) local_rank: 1 (pid: 109) of binary\n",
				childError, tableRow(8, -15), tableRow(9, 1)),
		},
		{
			"a silent death", "rank-died [9]: rank 9 died with SIGKILL...out-of-memory killer",
			log(failing(8, lostPeer), childError, tableRow(8, 1), tableRow(9, -9)),
		},
		{
			"a caught exception before the real one", "crash []: the job failed with KeyError: 1",
			log(traceback("ModuleNotFoundError: No module named 'apex'", "a.py", "f"),
				traceback("KeyError: 1", "a.py", "f")),
		},
		{
			"a warning before the real error", "crash []: the job failed with FileNotFoundError",
			log("gpu07:1:1 [1] a.cc:1 NCCL WARN bind failed: Address already in use\nFileNotFoundError: a.yaml\n"),
		},
		{
			"only victims", "rank-died []: rank 0 lost its connection...rank 1 has printed no error",
			log(failing(0, lostPeer), failing(2, lostPeer)),
		},
		{
			"an earlier attempt", "crash [0]: rank 0 failed with OSError",
			log(failing(1, "KeyError: 1"), tableRow(9, 1), someSteps, failing(0, "OSError: 5")),
		},
		{
			"a log for each rank", "crash [3]: local rank 3 failed with KeyError",
			[]string{
				"attempt_0/2/stderr.log", traceback(lostPeer, "a.py", "f"),
				"attempt_0/3/stderr.log", traceback("KeyError: 1", "a.py", "f"),
			},
		},
		{
			"an optional import, steps, and a hang", "rank-stuck [1]",
			log(traceback("ImportError: apex", "a.py", "f"), someSteps, timeout("ALLREDUCE", 7, 1, 0, 2)),
		},
		{"steps that come out of a buffer", "crash []", log(traceback("KeyError: 1", "a.py", "f"), someSteps)},
		{
			"an error with no rank, and one silent rank", "oom [0]: the job failed with MemoryError",
			log(traceback("MemoryError", "a.py", "f"), timeout("ALLREDUCE", 7, 1, 1)),
		},
		{
			"DeepSpeed's report", "rank-died []: a rank died with SIGKILL",
			log("[ERROR] [launch.py:1] [", strings.Repeat("'--flag', ", 99), "'x'] exits with return code = -9\n"),
		},
		{"only a logger's error", "crash []: the job failed with found NaN", log(someSteps, "ERROR:app:found NaN\n")},
		{
			"a lost process of JAX", "rank-died [37]",
			log("UNAVAILABLE: Task /job:jax_worker/replica:0/task:37 heartbeat timeout. This indicates a failure\n"),
		},
		{"a quota", "crash...a restart cannot help: the disk quota", log(failing(0, "OSError: Disk quota exceeded"))},
		{"a rate limit", "crash...would wait and restart", log("HTTPError: 429 Client Error: Too Many Requests\n")},
		{"a healthy job", "unknown []: the log shows no failure; its last step is 5", log("OSError: 5\n", someSteps)},
	})
}

func TestWhatSlurmAndTheKernelSay(t *testing.T) {
	const oomKill = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
	const kernelOOM = "[99.1] Out of memory: Killed process 109 (python) total-vm:1kB\n"
	checkCases(t, []testCase{
		{
			"the time limit", "cancelled []: Slurm ended the job due to time limit; its last step is 5",
			log(someSteps, timeLimit, failing(0, "RuntimeError: DataLoader worker is killed by signal: Terminated")),
		},
		{"scancel", "cancelled []", log(someSteps, cancelled, "srun: error: gpu07: task 0: Terminated\n")},
		{"a crash that cancels the step", "crash [1]", log(failing(1, "KeyError: 1"), cancelled)},
		{
			"a task's segfault", "rank-died [3]: task 3 of srun",
			log("srun: error: gpu07: task 3: Segmentation fault\n", cancelled),
		},
		{"an OOM kill", "oom [9]: rank 9 died with SIGKILL; Slurm reports", log(tableRow(9, -9), oomKill)},
		{
			"a failed node", "node-lost []: Slurm reports the failure of gpu07",
			log("srun: error: Node failure on gpu07\n"),
		},
		{"the kernel's OOM kill", "oom []: the kernel killed process 109 (python)", []string{"dmesg", kernelOOM}},
		{
			"the OOM kill of another program", "rank-stuck [1]...the kernel's log also has",
			[]string{"a.log", timeout("ALLREDUCE", 7, 1, 0, 2), "dmesg", strings.Replace(kernelOOM, "python", "vi", 1)},
		},
		{"an Xid", "gpu-fault []: GPU 0000:3b:00.0: Xid 79", []string{"messages", fallenGPU}},
		{
			"a program's Xid", "crash []: GPU 0000:3b:00.0: Xid 31",
			[]string{"dmesg", "NVRM: Xid (PCI:0000:3b:00): 31, x\n"},
		},
		{
			"an Xid that explains a timeout",
			"gpu-fault [1]: GPU 0000:3b:00.0: Xid 79...the first symptom was rank-stuck",
			[]string{"a.log", timeout("ALLREDUCE", 7, 1, 0, 2), "dmesg", fallenGPU},
		},
		{
			"an Xid that has nothing to do with the error", "crash [1]: rank 1 failed...the kernel's log also has",
			[]string{"a.log", failing(1, "KeyError: 1"), "dmesg", fallenGPU},
		},
	})
}

func TestWatchdogsInLogs(t *testing.T) {
	checkCases(t, []testCase{
		{
			"a silent rank", "rank-stuck [2]: ranks 0-1,3 timed out in allreduce #7; rank 2 did not",
			log(timeout("ALLREDUCE", 7, 1, 0, 1, 3)),
		},
		{
			"a silent rank that has printed before", "rank-stuck [3]",
			log("[rank3]:[W102 10:00:00.1 a.cpp:1] hello\n", timeout("ALLREDUCE", 7, 1, 0, 1, 2)),
		},
		{
			"the aborts in the launcher's table", "rank-stuck [8]: ranks 9-11 timed out in scatter #7",
			log(timeout("SCATTER", 7, 1, 10), childError,
				tableRow(8, -15), tableRow(10, -6), tableRow(11, -6), tableRow(9, -6)),
		},
		{
			"a rank whose status shows that it never joined", "rank-stuck [5]: rank 5 never joined allreduce #7",
			log(timeout("ALLREDUCE", 7, 1, 0), status(0, "0", 7, 6), status(5, "0", 6, 6), status(1, "0", 9, 6)),
		},
		{
			"a rank that is behind", "rank-stuck [1]: rank 1 was behind, and timed out in allreduce #6",
			log(timeout("ALLREDUCE", 7, 1, 0, 2), timeout("ALLREDUCE", 6, 1, 1), timeout("ALLREDUCE", 7, 1, 1)),
		},
		{
			"a rank that is ahead", "collective-mismatch [2]",
			log(timeout("ALLREDUCE", 7, 1, 0, 1), timeout("ALLREDUCE", 9, 1, 2)),
		},
		{
			"another operation", "collective-mismatch [0]: rank 0 timed out in broadcast #7 of size 1, but ranks 1-2",
			log(timeout("BROADCAST", 7, 1, 0), timeout("ALLREDUCE", 7, 1, 1, 2)),
		},
		{
			"another size", "collective-mismatch [2]",
			log(timeout("ALLREDUCE", 7, 64, 0, 1), timeout("ALLREDUCE", 7, 1, 2)),
		},
		{
			"the numbers of two groups", "collective-hang []",
			log(timeout("ALLREDUCE", 7, 1, 0, 1), status(0, "4", 7, 6), status(1, "4", 7, 6),
				timeout("ALLGATHER", 3, 1, 2, 3), status(2, "5", 3, 2), status(3, "5", 3, 2)),
		},
		{
			"old versions have no numbers", "collective-mismatch [0]",
			log(strings.ReplaceAll(timeout("BROADCAST", 7, 1, 0)+timeout("ALLREDUCE", 7, 1, 1, 2), "SeqNum=7, ", "")),
		},
		{"a log that may have been cut", "collective-hang []", log(timeout("ALLREDUCE", 7, 1, 0, 3, 4))},
		{
			"only the statuses", "rank-stuck [1]: rank 1 never joined collective #7",
			log(status(0, "0", 9, 6), status(1, "0", 6, 6)),
		},
		{"sends have their own numbers", "collective-hang []", log(timeout("SEND", 7, 1, 0), timeout("RECV", 3, 1, 1))},
		{
			"all ranks", "collective-hang []: ranks 0-2 timed out in allreduce #7",
			log(timeout("ALLREDUCE", 7, 1, 0, 1, 2)),
		},
		{"the log of a later node", "collective-hang []", log(timeout("ALLREDUCE", 7, 1, 4, 5, 6, 7))},
		{
			"one rank of many", "collective-hang []...no timeout was reported by ranks 0-2",
			log(timeout("ALLREDUCE", 7, 1, 3)),
		},
		{
			"a monitored barrier", "rank-stuck [2 5]",
			log(failing(0, "RuntimeError: [Rank 0]: Ranks 2, 5 failed to pass monitoredBarrier in 1000 ms")),
		},
		{
			"a crash before the timeout", "crash [1]: rank 1 failed with KeyError",
			log(failing(1, "KeyError: 1"), timeout("ALLREDUCE", 7, 1, 0, 2)),
		},
		{"the time limit after the timeout", "rank-stuck [1]", log(timeout("ALLREDUCE", 7, 1, 0, 2), timeLimit)},
		{
			"stacks beside the log", "rank-stuck [1]: rank 1 never joined all_reduce; it is in load_batch",
			[]string{"a.log", timeout("ALLREDUCE", 7, 1, 0), "rank0.txt", inAllReduce, "rank1.txt", inLoadBatch},
		},
	})
}
