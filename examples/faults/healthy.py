"""Healthy PyTorch jobs that take no step for SECONDS. stepwatch must not kill any of them.

stepwatch --timeout 5 torchrun --nproc-per-node 2 examples/faults/healthy.py CASE [SECONDS]

A project's name with a number refers to the issue in that project's tracker which describes such a job.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset

import stepwatch
from harness import Training, join, run_case

SECONDS = float(sys.argv[2]) if len(sys.argv) > 2 else 15.0


def _count_until_time_is_up() -> Iterator[int]:
    """Yield 0, 1, 2 and so on for SECONDS."""
    end = time.monotonic() + SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())


def evaluation_on_rank_0() -> None:
    """Rank 0 evaluates, and the other ranks wait in a collective meanwhile (ultralytics 3057)."""

    def evaluate() -> None:
        with torch.no_grad():
            for _ in _count_until_time_is_up():
                torch.randn(256, 256).mm(torch.randn(256, 256)).relu().sum()

    Training().steps_around(evaluate, rank=0)


def tokenising_on_rank_0() -> None:
    """Before the first step, rank 0 tokenises text in pure Python (transformers 17106)."""
    join()
    if torch.distributed.get_rank() == 0:
        words: Counter[str] = Counter()
        for line in _count_until_time_is_up():
            words.update(re.findall(r"\w+", f"line {line % 1000} of some text"))
    torch.distributed.barrier()


def slow_checkpoint() -> None:
    """Rank 0 writes a checkpoint very slowly, and its CPU is idle."""

    def save() -> None:
        with open("model.ckpt", "wb", buffering=0) as file:
            for _ in _count_until_time_is_up():
                file.write(bytes(512))
                time.sleep(0.25)

    Training().steps_around(save, rank=0)


def compilation() -> None:
    """One rank meets new code in the middle of the training, and compiles it with Inductor (PyTorch 108971)."""

    def compile_more() -> None:
        for size in _count_until_time_is_up():
            torch.compiler.reset()
            torch.compile(lambda x: (x.sin() * x.cos()).softmax(0), dynamic=False)(torch.ones(size + 2))

    Training().steps_around(compile_more)


class SlowStream(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        for index in _count_until_time_is_up():
            time.sleep(0.2)
            yield index


def skipping_batches() -> None:
    """A resumed job skips the batches that it has already seen, and reads them from a slow source."""
    Training().steps_around(lambda: list(DataLoader(SlowStream())), rank=None)


def long_native_call() -> None:
    """One rank computes in a single native call, during which no Python frame changes."""

    def time_key_derivation(iterations: int) -> float:
        start = time.process_time()
        hashlib.pbkdf2_hmac("sha256", b"key", b"salt", iterations)
        return time.process_time() - start

    def derive_a_slow_key() -> None:
        seconds_per_iteration = time_key_derivation(300_000) / 300_000
        time_key_derivation(int(1.1 * SECONDS / seconds_per_iteration))

    Training().steps_around(derive_a_slow_key)


def counters_that_reset() -> None:
    """The step number starts again at 0 in each epoch, so it is the same at the end of every epoch."""
    join()
    for _ in _count_until_time_is_up():
        for step in range(3):
            stepwatch.beat(step)
        time.sleep(0.5)


def nothing_left_to_do() -> None:
    """A resumed job finds that it has finished, and only writes out its model."""
    join()
    for part in _count_until_time_is_up():
        with open(f"export.{os.getpid()}.{part % 4}", "wb") as file:
            torch.save(torch.ones(16), file)
        time.sleep(0.5)


def declared_phase() -> None:
    """Rank 0 waits and shows no sign of work, but the script has declared how long that may take."""

    def wait_for_service() -> None:
        with stepwatch.phase("remote evaluation", timeout=10 * SECONDS):
            time.sleep(SECONDS)

    Training().steps_around(wait_for_service, rank=0)


if __name__ == "__main__":
    run_case(globals())
