"""A training under torch.multiprocessing.spawn, which puts no rank into the environment of its processes.

    stepwatch --timeout 10 --startup-timeout 120 python examples/trainers/with_spawn.py

Rank 1 hangs at step 25, unless the job has resumed from a checkpoint.
"""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT = Path("spawn-example.pt")


def train(rank: int, rendezvous_folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{rendezvous_folder}/ranks", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    start = 0
    if CHECKPOINT.exists():
        start, weights, optimizer_state = torch.load(CHECKPOINT)
        model.load_state_dict(weights)
        optimizer.load_state_dict(optimizer_state)
    for step in range(start + 1, 41):
        if step == 25 and rank == 1 and start == 0:
            threading.Event().wait()
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if step % 10 == 0 and rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), CHECKPOINT)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (folder,), nprocs=2)  # type: ignore[attr-defined, no-untyped-call]
    print("finished at step 40")
