"""Healthy PyTorch jobs that take no step for SECONDS. None may be killed.

stepwatch --timeout 5 torchrun --nproc-per-node 2 examples/faults/healthy.py CASE [SECONDS]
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
from harness import Training, join, run

SECONDS = float(sys.argv[2]) if len(sys.argv) > 2 else 15.0


def _rounds() -> Iterator[int]:
    end = time.monotonic() + SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())


def evaluation_on_rank_0() -> None:
    """The others wait in a collective meanwhile (ultralytics 3057)."""

    def evaluate() -> None:
        with torch.no_grad():
            for _ in _rounds():
                torch.randn(256, 256).mm(torch.randn(256, 256)).relu().sum()

    Training().around(evaluate, rank=0)


def tokenising_on_rank_0() -> None:
    """In pure Python, and before the first step (transformers 17106)."""
    join()
    if torch.distributed.get_rank() == 0:
        words: Counter[str] = Counter()
        for line in _rounds():
            words.update(re.findall(r"\w+", f"line {line % 1000} of some text"))
    torch.distributed.barrier()


def slow_checkpoint() -> None:
    """The file grows by a trickle, and the CPU is idle."""

    def save() -> None:
        with open("model.ckpt", "wb", buffering=0) as file:
            for _ in _rounds():
                file.write(bytes(512))
                time.sleep(0.25)

    Training().around(save, rank=0)


def compilation() -> None:
    """One rank meets new code in mid-run, and compiles it with Inductor (PyTorch 108971)."""

    def compile_more() -> None:
        for size in _rounds():
            torch.compiler.reset()
            torch.compile(lambda x: (x.sin() * x.cos()).softmax(0), dynamic=False)(torch.ones(size + 2))

    Training().around(compile_more)


class SlowStream(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        for index in _rounds():
            time.sleep(0.2)
            yield index


def skipping_batches() -> None:
    """A resumed job reads its way back to where it was, from a slow source."""
    Training().around(lambda: list(DataLoader(SlowStream())), rank=None)


def long_native_call() -> None:
    """A single call, during which no Python frame moves."""

    def derive(iterations: int) -> float:
        start = time.process_time()
        hashlib.pbkdf2_hmac("sha256", b"key", b"salt", iterations)
        return time.process_time() - start

    Training().around(lambda: derive(int(1.1 * SECONDS / derive(300_000) * 300_000)))


def counters_that_reset() -> None:
    """The step starts again at 0 in each epoch, and is always the same when an epoch is over."""
    join()
    for _ in _rounds():
        for step in range(3):
            stepwatch.beat(step)
        time.sleep(0.5)


def nothing_left_to_do() -> None:
    """A resumed job finds that it has finished, and only writes out its model."""
    join()
    for part in _rounds():
        with open(f"export.{os.getpid()}.{part % 4}", "wb") as file:
            torch.save(torch.ones(16), file)
        time.sleep(0.5)


def declared_phase() -> None:
    """Nothing can be seen to work, but the script has said how long it may take."""

    def wait_for_service() -> None:
        with stepwatch.phase("remote evaluation", timeout=10 * SECONDS):
            time.sleep(SECONDS)

    Training().around(wait_for_service, rank=0)


if __name__ == "__main__":
    run(globals())
