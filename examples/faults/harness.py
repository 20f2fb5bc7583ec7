"""A small training on the CPU, which the cases in hangs.py and healthy.py share. It runs under torchrun and mpirun."""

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
    """Join the default process group."""
    # mpirun provides no rendezvous store, so under mpirun the ranks meet in a file.
    init_method = None if "MASTER_ADDR" in os.environ else f"file://{os.getcwd()}/store.{os.getppid()}"
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)


class Training:
    """A DistributedDataParallel model with its optimizer. Creating a Training joins the process group."""

    def __init__(self) -> None:
        join()
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def steps(self, count: int = 5) -> Training:
        """Take some optimizer steps, each of which needs all ranks."""
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(torch.ones(4)).sum().backward()
            self.optimizer.step()
        return self

    def steps_around(self, event: Callable[[], object], rank: int | None = 1) -> None:
        """Take some steps, call `event` on one rank, and take more steps. If `rank` is None, all ranks call `event`."""
        self.steps()
        if rank in (RANK, None):
            event()
        self.steps()


def run_case(cases: dict[str, Any]) -> None:
    """Run the case that the first argument names. Every public function of the main module is a case."""
    case_names = [
        name for name, case in cases.items() if name[0].islower() and getattr(case, "__module__", "") == "__main__"
    ]
    if len(sys.argv) < 2 or sys.argv[1] not in case_names:
        sys.exit(f"usage: {sys.argv[0]} CASE, one of: {', '.join(case_names)}")
    cases[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
