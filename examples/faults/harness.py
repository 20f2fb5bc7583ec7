"""The small training into which hangs.py and healthy.py put their cases. It runs under torchrun and mpirun."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
WORLD = int(os.environ.get("WORLD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])


def join(rank: int = RANK, world: int = WORLD) -> None:
    # mpirun brings no store of its own, so there the ranks meet in a file.
    meeting = None if "MASTER_ADDR" in os.environ else f"file://{os.getcwd()}/store.{os.getppid()}"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=world)


class Training:
    def __init__(self) -> None:
        join()
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def steps(self, count: int = 5) -> Training:
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(torch.ones(4)).sum().backward()
            self.optimizer.step()
        return self

    def around(self, event: Callable[[], object], rank: int | None = 1) -> None:
        """Take some steps, let something happen to one rank or to all, and take some more."""
        self.steps()
        if rank in (RANK, None):
            event()
        self.steps()


def run(cases: dict[str, Any]) -> None:
    known = [
        name for name, case in cases.items() if name[0].islower() and getattr(case, "__module__", "") == "__main__"
    ]
    if len(sys.argv) < 2 or sys.argv[1] not in known:
        sys.exit(f"usage: {sys.argv[0]} CASE, one of: {', '.join(known)}")
    cases[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
