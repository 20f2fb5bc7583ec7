"""FSDP2, with sharded checkpoints from torch.distributed.checkpoint.

    stepwatch --timeout 10 --startup-timeout 120 torchrun --nproc-per-node 2 examples/trainers/with_fsdp2.py

Rank 1 hangs at step 25 in the first attempt, and crashes at step 35 in the second. The third attempt finishes.
"""

from __future__ import annotations

import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CHECKPOINTS = Path("fsdp2-example")


def load_batch(step: int, start: int) -> torch.Tensor:
    if dist.get_rank() == 1 and (start, step) == (0, 25):
        threading.Event().wait()
    if dist.get_rank() == 1 and (start, step) == (20, 35):
        raise ValueError("bad sample")
    return torch.randn(4, 8)


def train() -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())

    # The metadata is written last, so only a complete checkpoint has that file.
    start = max((int(path.parent.name) for path in CHECKPOINTS.glob("*/.metadata")), default=0)
    if start > 0:
        weights, moments = get_state_dict(model, optimizer)
        load({"model": weights, "optimizer": moments}, checkpoint_id=CHECKPOINTS / str(start))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    for step in range(start + 1, 41):
        model(load_batch(step, start)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            weights, moments = get_state_dict(model, optimizer)
            save({"model": weights, "optimizer": moments}, checkpoint_id=CHECKPOINTS / str(step))
    if dist.get_rank() == 0:
        print(f"finished at step {step}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
