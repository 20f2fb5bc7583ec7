"""Ways in which a PyTorch job hangs or dies. docs/causes.md has the diagnosis of each.

stepwatch --timeout 5 --max-restarts 0 torchrun --nproc-per-node 2 examples/faults/hangs.py CASE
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

from harness import RANK, WORLD, Training, join, run

FOR_EVER = 3600


def sleeping_rank() -> None:
    Training().around(lambda: time.sleep(FOR_EVER))


def spinning_rank() -> None:
    """It uses a whole core, and gets nowhere."""

    def spin() -> None:
        ready = False
        while not ready:
            pass

    Training().around(spin)


def polling_rank() -> None:
    """It polls for a file, and logs that it does."""

    def poll() -> None:
        with open("poll.log", "a") as log:
            while not Path("never").exists():
                print(f"{time.time()} still waiting", file=log, flush=True)
                time.sleep(0.2)

    Training().around(poll)


def stopped_rank() -> None:
    Training().around(lambda: os.kill(os.getpid(), signal.SIGSTOP))


def gil_deadlock() -> None:
    """One thread has the GIL and wants a mutex. The main thread has the mutex and wants the GIL."""

    def deadlock() -> None:
        mutex = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
        threading.Timer(0.1, lambda: ctypes.PyDLL(None).pthread_mutex_lock(mutex)).start()
        time.sleep(1)

    Training().around(deadlock)


def chain_of_groups() -> None:
    """Three ranks: 0 waits for 1 in one group, and 1 waits for 2 in another."""
    Training().steps()
    groups: list[Any] = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    if RANK == 2:
        time.sleep(FOR_EVER)
    dist.all_reduce(torch.ones(1), group=groups[RANK])


def different_collectives() -> None:
    """Three ranks, of which only one logs a metric that needs all (Lightning 19106)."""
    Training().steps()
    if RANK == 2:
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def uneven_batches() -> None:
    """Three ranks, of which one runs out of data first (PyTorch 33148)."""
    Training().steps(5 if RANK == 0 else 6)


class Numbers(Dataset[int]):
    def __init__(self, stuck_at: int = -1) -> None:
        self.stuck_at = stuck_at

    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> int:
        if index == self.stuck_at:
            time.sleep(FOR_EVER)
        return index


def stuck_worker() -> None:
    Training().around(lambda: list(DataLoader(Numbers(stuck_at=3), num_workers=2)))


class Fatal(Numbers):
    """The worker dies while it is unpickling this, so its parent can never finish sending it."""

    def __reduce__(self) -> tuple[object, ...]:
        return os._exit, (1,), bytes(1 << 20)


def worker_died_at_spawn() -> None:
    """RETURNN 1514."""
    Training().around(lambda: list(DataLoader(Fatal(), num_workers=1, multiprocessing_context="spawn")))


def stale_build_lock() -> None:
    """An earlier job was killed while it built an extension (PyTorch 189245)."""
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
    training = Training().steps()
    with open("cache.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if RANK == 0 else fcntl.LOCK_UN)
        dist.barrier()
        fcntl.flock(file, fcntl.LOCK_EX)
        training.steps()


def hung_file_system() -> None:
    """The second argument is a file on a file system that does not answer."""
    Training().around(Path(sys.argv[2]).read_bytes)


def missing_rank() -> None:
    """The script expects one more rank than was started (Lightning 4389)."""
    join(world=WORLD + 1)


def doubled_rank() -> None:
    """Three ranks, of which two take themselves for rank 1."""
    join(rank=min(RANK, 1))


class Unwilling(dist.ProcessGroup):
    """Gloo always lets go. NCCL does not while a peer still holds a communicator, and this stands in for it."""

    def shutdown(self) -> None:
        time.sleep(FOR_EVER)


def hang_in_destroy() -> None:
    """Megatron-Bridge 3595."""
    Training().steps()
    dist.Backend.register_backend("unwilling", lambda _, rank, size, __: Unwilling(rank, size), devices=["cpu"])
    dist.new_group(backend="unwilling")


def thread_that_never_ends() -> None:
    Training().steps()
    threading.Thread(target=time.sleep, args=[FOR_EVER]).start()


def error_then_hang_in_destroy() -> None:
    """The traceback is never printed, since the clean-up comes first."""
    try:
        hang_in_destroy()
        raise ValueError(f"bad sample on rank {RANK}")
    finally:
        dist.destroy_process_group()


def exception() -> None:
    def fail() -> None:
        raise ValueError("bad sample 17")

    Training().around(fail)


def out_of_memory() -> None:
    Training().around(lambda: torch.empty(1 << 50))


def segfault() -> None:
    """Three ranks. The other two print pages of connection errors (NVIDIA Fuser 3124)."""
    Training().around(lambda: ctypes.string_at(0))


def silent_exit() -> None:
    """The rank exits with 0, so the launcher is content, and a child of it holds its connections open."""

    def leave() -> None:
        if os.fork() == 0:
            time.sleep(FOR_EVER)
        os._exit(0)

    Training().around(leave)


def hidden_breakpoint() -> None:
    """The prompt is lost among the output (torchtitan 652). Standard input must be open, and no terminal."""
    Training().around(breakpoint, rank=0)


def all_asleep() -> None:
    Training().around(lambda: time.sleep(FOR_EVER), rank=None)


if __name__ == "__main__":
    run(globals())
