"""Ways in which a PyTorch job hangs or dies. docs/causes.md has the diagnosis of each.

stepwatch --timeout 5 --max-restarts 0 torchrun --nproc-per-node 2 examples/faults/hangs.py CASE

A case needs two ranks and goes wrong on rank 1, unless its docstring says otherwise. A project's name with a number
refers to the issue in that project's tracker which reports such a failure.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset
from torch.utils.file_baton import FileBaton

from harness import RANK, WORLD, Training, join, run_case

FOREVER_SECONDS = 3600


def sleeping_rank() -> None:
    """A rank sleeps, and the other rank waits for it in a collective."""
    Training().steps_around(lambda: time.sleep(FOREVER_SECONDS))


def spinning_rank() -> None:
    """A rank uses a whole core in a loop that never ends."""

    def spin() -> None:
        ready = False
        while not ready:
            pass

    Training().steps_around(spin)


def polling_rank() -> None:
    """A rank polls for a file that never appears, and writes a log line at each try."""

    def poll() -> None:
        with open("poll.log", "a") as log:
            while not Path("never").exists():
                print(f"{time.time()} still waiting", file=log, flush=True)
                time.sleep(0.2)

    Training().steps_around(poll)


def stopped_rank() -> None:
    """A rank is stopped by SIGSTOP."""
    Training().steps_around(lambda: os.kill(os.getpid(), signal.SIGSTOP))


def gil_deadlock() -> None:
    """One thread has the GIL and wants a mutex. The main thread has the mutex and wants the GIL."""

    def deadlock() -> None:
        mutex = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
        threading.Timer(0.1, lambda: ctypes.PyDLL(None).pthread_mutex_lock(mutex)).start()
        time.sleep(1)

    Training().steps_around(deadlock)


def chain_of_groups() -> None:
    """Of three ranks, rank 0 waits for rank 1 in one group, and rank 1 waits for rank 2 in another group."""
    Training().steps()
    groups: list[Any] = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    if RANK == 2:
        time.sleep(FOREVER_SECONDS)
    dist.all_reduce(torch.ones(1), group=groups[RANK])


def different_collectives() -> None:
    """Of three ranks, only rank 2 logs a metric whose all_reduce needs every rank (Lightning 19106)."""
    Training().steps()
    if RANK == 2:
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def uneven_batches() -> None:
    """Of three ranks, rank 0 runs out of data first (PyTorch 33148)."""
    Training().steps(5 if RANK == 0 else 6)


class NumbersDataset(Dataset[int]):
    def __init__(self, stuck_at: int = -1) -> None:
        self.stuck_at = stuck_at

    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> int:
        if index == self.stuck_at:
            time.sleep(FOREVER_SECONDS)
        return index


def stuck_worker() -> None:
    """A data loader's worker never returns a sample."""
    Training().steps_around(lambda: list(DataLoader(NumbersDataset(stuck_at=3), num_workers=2)))


class DatasetThatKillsItsWorker(NumbersDataset):
    """A worker exits while it unpickles this dataset, so the worker's parent can never finish sending the dataset."""

    def __reduce__(self) -> tuple[object, ...]:
        return os._exit, (1,), bytes(1 << 20)


def worker_died_at_spawn() -> None:
    """A data loader's worker dies while it is being started (RETURNN 1514)."""
    Training().steps_around(
        lambda: list(DataLoader(DatasetThatKillsItsWorker(), num_workers=1, multiprocessing_context="spawn"))
    )


def stale_build_lock() -> None:
    """All ranks wait for the lock of an earlier job that was killed while it built an extension (PyTorch 189245)."""
    join()
    Path("build.lock").touch()
    baton = FileBaton("build.lock")
    if not baton.try_acquire():
        baton.wait()


def lock_wait_that_logs() -> None:
    """Before the first step, rank 1 waits for a download that rank 0 has locked (huggingface_hub 2543)."""
    join()
    lock = filelock.FileLock("download.lock")
    if RANK == 0:
        lock.acquire()
    dist.barrier()
    start = time.monotonic()
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except filelock.Timeout:
            print(f"still waiting to acquire the lock (elapsed: {time.monotonic() - start:.1f} seconds)", flush=True)
    dist.barrier()


def blocking_lock() -> None:
    """A rank blocks in flock on a file that rank 0 has locked."""
    training = Training().steps()
    with open("cache.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if RANK == 0 else fcntl.LOCK_UN)
        dist.barrier()
        fcntl.flock(file, fcntl.LOCK_EX)
        training.steps()


def hung_file_system() -> None:
    """A rank reads the file that the second argument names, on a file system that does not answer."""
    Training().steps_around(Path(sys.argv[2]).read_bytes)


def missing_rank() -> None:
    """The script expects one more rank than was started (Lightning 4389)."""
    join(world=WORLD + 1)


def doubled_rank() -> None:
    """Of three processes, two claim to be rank 1."""
    join(rank=min(RANK, 1))


class GroupThatHangsInShutdown(dist.ProcessGroup):
    """Stands in for NCCL, whose shutdown blocks while another rank still holds a communicator. Gloo's never blocks."""

    def shutdown(self) -> None:
        time.sleep(FOREVER_SECONDS)


def hang_in_destroy() -> None:
    """The training is finished, but no rank gets out of destroy_process_group (Megatron-Bridge 3595)."""
    Training().steps()

    def create_group(_store: object, rank: int, size: int, _timeout: object) -> dist.ProcessGroup:
        return GroupThatHangsInShutdown(rank, size)

    dist.Backend.register_backend("hanging", create_group, devices=["cpu"])
    dist.new_group(backend="hanging")


def thread_that_never_ends() -> None:
    """The training is finished, but each rank's interpreter waits for a thread that is not a daemon."""
    Training().steps()
    threading.Thread(target=time.sleep, args=[FOREVER_SECONDS]).start()


def error_then_hang_in_destroy() -> None:
    """A single rank raises an exception. Its traceback is never printed, because the clean-up hangs first."""
    try:
        hang_in_destroy()
        raise ValueError(f"bad sample on rank {RANK}")
    finally:
        dist.destroy_process_group()


def exception() -> None:
    """A rank raises an exception."""

    def fail() -> None:
        raise ValueError("bad sample 17")

    Training().steps_around(fail)


def out_of_memory() -> None:
    """A rank cannot allocate a tensor."""
    Training().steps_around(lambda: torch.empty(1 << 50))


def segfault() -> None:
    """Of three ranks, one gets SIGSEGV. The other two print pages of connection errors (NVIDIA Fuser 3124)."""
    Training().steps_around(lambda: ctypes.string_at(0))


def silent_exit() -> None:
    """A rank exits with code 0, which the launcher accepts. A child of that rank keeps the rank's connections open."""

    def exit_and_leave_a_child() -> None:
        if os.fork() == 0:
            time.sleep(FOREVER_SECONDS)
        os._exit(0)

    Training().steps_around(exit_and_leave_a_child)


def hidden_breakpoint() -> None:
    """Rank 0 stops at a breakpoint, whose prompt is lost among the output (torchtitan 652).

    Standard input must be open, and must not be a terminal.
    """
    Training().steps_around(breakpoint, rank=0)


def all_asleep() -> None:
    """All ranks sleep, so no rank is the culprit."""
    Training().steps_around(lambda: time.sleep(FOREVER_SECONDS), rank=None)


if __name__ == "__main__":
    run_case(globals())
