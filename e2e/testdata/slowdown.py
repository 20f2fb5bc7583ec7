"""A job without PyTorch whose pace the test sets with files. Its argument is the number of its ranks."""

import os
import time
from pathlib import Path

import stepwatch

RANK = int(os.environ.get("RANK", "0"))

# The barrier is compiled under the name of PyTorch's file, so that stepwatch takes the barrier for a collective.
BARRIER = """
import sys

def barrier():
    with open(f"at-{RANK}", "a") as file:
        file.write("x")
    while min(map(barriers_reached, range(int(sys.argv[1])))) < barriers_reached(RANK):
        if Path("done").exists():
            sys.exit()
        time.sleep(0.005)
"""
exec(compile(BARRIER, "site-packages/torch/distributed/distributed_c10d.py", "exec"))


def barriers_reached(rank: int) -> int:
    path = Path(f"at-{rank}")
    return path.stat().st_size if path.exists() else 0


def load_batch(step: int) -> None:
    if RANK == 1 and step % 3 == 0 and Path("slow").exists():
        time.sleep(1)


def evaluate() -> None:
    while Path("evaluate").exists():
        time.sleep(0.4)
        stepwatch.beat()


def main() -> None:
    step = 0
    while not Path("done").exists():
        step += 1
        load_batch(step)
        time.sleep(0.06)
        globals()["barrier"]()
        stepwatch.beat()
        evaluate()


main()
